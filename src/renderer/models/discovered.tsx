// The models that Ollama, LM Studio and Hugging Face's cache hold on this PC.
import { useEffect, useState, type ReactNode } from 'react';
import { STORE_NAMES, type DiscoveredModel } from '../../shared/discover.ts';
import { formatSize } from '../../shared/sizes.ts';
import type { Status } from '../../shared/status.ts';
import { Card } from '../parts/layout.tsx';
import { ErrorNotice } from '../parts/task-report.tsx';
import { counted } from '../parts/words.ts';
import { Offer, OfferList, useOffers } from './offer.tsx';

/** A longer list would push the rest of the screen out of sight. */
const SHOWN_AT_FIRST = 6;

/** What the host's exact reasons come to. */
const CAUSES: Partial<Record<string, string>> = {
  architecture_unsupported: 'Stagecoach doesn’t run this kind of model.',
  weight_format_unsupported: 'Its weights are in a form that Stagecoach doesn’t run.',
};

function Row({ model }: { model: DiscoveredModel }): ReactNode {
  const { source, name, store, bytes, added, problem, notes } = model;
  const action = ['Add', `Add ${name} from ${STORE_NAMES[store]}`] as const;
  return (
    <Offer source={source} title={name} added={added} action={problem ? undefined : action}>
      <p className="small muted" title={source}>
        {STORE_NAMES[store]}
        {bytes > 0 && ` · ${formatSize(bytes)}`}
        {added !== null && added !== name && ` · here as ${added}`}
      </p>
      {problem && (
        <p className="small">
          {CAUSES[problem.code] ?? 'Its files are incomplete, or can’t be read.'}{' '}
          <span className="muted">
            {problem.message} {problem.remedy}
          </span>
        </p>
      )}
      {notes.map((text) => (
        <p key={text} className="small">
          {text}
        </p>
      ))}
    </Offer>
  );
}

function Rows({ models }: { models: readonly DiscoveredModel[] }): ReactNode {
  return (
    <OfferList>
      {models.map((model) => (
        <Row key={model.store + model.source} model={model} />
      ))}
    </OfferList>
  );
}

export function Discovered({ status }: { status: Status }): ReactNode {
  const [looks, setLooks] = useState(0);
  const [showsAll, setShowsAll] = useState(false);
  const lookAgain = (): void => setLooks((count) => count + 1);
  // The owner may come back from a download in one of those programs.
  useEffect(() => {
    addEventListener('focus', lookAgain);
    return () => removeEventListener('focus', lookAgain);
  }, []);
  const own = status.models.map(({ name, id }) => [name, id]);
  const { offers = [], error, isFresh } = useOffers('discover', [looks, own]);
  const usable = offers.filter(({ problem }) => !problem);
  const refused = offers.filter(({ problem }) => problem);
  const isCut = !showsAll && usable.length > SHOWN_AT_FIRST + 1;
  const again = (
    <button className="quiet small" onClick={lookAgain}>
      {isFresh ? 'Look again' : 'Looking…'}
    </button>
  );
  return (
    <Card title="In your other apps" actions={again}>
      {error && <ErrorNotice error={error} />}
      <p className="muted">
        {offers.length > 0
          ? 'Adding one makes a copy, which starts private. Their files are never changed.'
          : `Models that Ollama, LM Studio or Hugging Face’s cache hold on this PC are listed here.${isFresh && !error ? ' None were found.' : ''}`}
      </p>
      {usable.length > 0 && <Rows models={isCut ? usable.slice(0, SHOWN_AT_FIRST) : usable} />}
      {isCut && (
        <div>
          <button className="quiet" onClick={() => setShowsAll(true)}>
            Show all {usable.length}
          </button>
        </div>
      )}
      {refused.length > 0 && (
        <details open={usable.length === 0}>
          <summary>{counted(refused.length, 'model')} that can’t be added</summary>
          <Rows models={refused} />
        </details>
      )}
    </Card>
  );
}

/** For a newcomer without a model, who may have one elsewhere. */
export function DiscoveredHint({ onShow }: { onShow: () => void }): ReactNode {
  const { offers = [] } = useOffers('discover', null);
  const usable = offers.filter(({ problem, added }) => !problem && added === null);
  if (usable.length === 0) return null;
  const stores = new Intl.ListFormat('en').format(
    new Set(usable.map(({ store }) => STORE_NAMES[store])),
  );
  return (
    <div className="row wrap">
      <p className="grow heading muted">
        You already have {counted(usable.length, 'model')} in {stores}.
      </p>
      <button onClick={onShow}>Choose from those</button>
    </div>
  );
}
