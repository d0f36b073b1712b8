// The published models that Stagecoach suggests, and the starter among them.
import { useState, type ReactNode } from 'react';
import { describeSpeeds, formatSpeed, type CatalogueEntry } from '../../shared/catalogue.ts';
import type { ErrorBody } from '../../shared/errors.ts';
import { formatSize } from '../../shared/sizes.ts';
import type { Status } from '../../shared/status.ts';
import { goTo } from '../navigation.ts';
import { Card } from '../parts/layout.tsx';
import { ErrorNotice } from '../parts/task-report.tsx';
import { counted } from '../parts/words.ts';
import { addSource, useImports } from './imports.ts';
import { Offer, OfferList, useOffers } from './offer.tsx';

/** What a newcomer sees beside the starter: the largest that fit, its nearest in size, and the network's fastest. */
const SHOWN_AT_FIRST = { largest: 2, nearest: 2, network: 3 };
/** A peer's free memory changes all the time, and a plan seldom does for less than this. */
const PEER_MEMORY_STEP_BYTES = 2 ** 28;

const FITS = {
  this_pc: <p className="dot good">Fits this PC</p>,
  network: <p className="dot busy">Fits with the network</p>,
  nowhere: <p className="dot muted">Needs more memory</p>,
};

function useCatalogue({ settings, peers, models }: Status): {
  offers?: CatalogueEntry[];
  error?: ErrorBody;
} {
  return useOffers('catalogue', [
    settings,
    peers.map((peer) => peer.contributing && Math.floor(peer.free_bytes / PEER_MEMORY_STEP_BYTES)),
    models.map(({ name, id }) => [name, id]),
  ]);
}

function Row({ entry }: { entry: CatalogueEntry }): ReactNode {
  const { source, title, maker, licence, fits, added, tokens_per_s: speed } = entry;
  const badges = (
    <>
      {entry.starter && fits === 'this_pc' && (
        <span className="badge starter">Best for this PC</span>
      )}{' '}
      {!entry.has_been_run && <span className="badge untried">Untried</span>}
    </>
  );
  const verdict = (
    <>
      {FITS[fits]}
      {speed !== null && <p className="small muted">about {formatSpeed(speed)}</p>}
    </>
  );
  return (
    <Offer {...{ source, title, added, verdict }} badge={badges} action={['Get', `Get ${title}`]}>
      <p className="small muted" title={source}>
        {formatSize(entry.download_bytes)} download · {formatSize(entry.memory_bytes)} of memory ·{' '}
        {entry.takes_pictures && 'Takes pictures · '}
        {maker}, {licence} licence
      </p>
      {!entry.fits_disk && added === null && (
        <p className="small failure">
          The disk may be too full: adding it needs up to{' '}
          {formatSize(entry.download_bytes + entry.stored_bytes)}.
        </p>
      )}
    </Offer>
  );
}

function Rows({ entries }: { entries: readonly CatalogueEntry[] }): ReactNode {
  if (entries.length === 0) return null;
  return (
    <OfferList>
      {entries.map((entry) => (
        <Row key={entry.source} entry={entry} />
      ))}
    </OfferList>
  );
}

/** "qwen 3.5" finds Qwen3.5, and "gemma4" finds Gemma 4. */
function matches({ title, maker, source }: CatalogueEntry, search: string): boolean {
  const plain = (text: string): string => text.toLowerCase().replace(/[\s_-]/g, '');
  const text = plain([title, maker, source].join('|'));
  return search.split(/\s+/).every((word) => text.includes(plain(word)));
}

function Groups({ entries }: { entries: readonly CatalogueEntry[] }): ReactNode {
  const [showsAll, setShowsAll] = useState(false);
  const others = entries.filter(({ starter }) => !starter);
  const starter = entries.filter((entry) => entry.starter);
  const tooLarge = others.filter(({ fits }) => fits === 'nowhere');
  const here = others.filter(({ fits }) => fits === 'this_pc').toReversed();
  const pooled = others
    .filter(({ fits }) => fits === 'network')
    .sort((a, b) => (b.tokens_per_s ?? 0) - (a.tokens_per_s ?? 0));
  const distance = ({ parameters }: CatalogueEntry): number =>
    Math.abs(Math.log(parameters / (starter[0]?.parameters ?? 1)));
  const first = new Set([
    ...here.slice(0, SHOWN_AT_FIRST.largest),
    ...here.toSorted((a, b) => distance(a) - distance(b)).slice(0, SHOWN_AT_FIRST.nearest),
    ...pooled.slice(0, SHOWN_AT_FIRST.network),
  ]);
  const fitting = [...here, ...pooled];
  const shown = fitting.filter((entry) => showsAll || first.has(entry));
  return (
    <>
      <Rows entries={[...starter, ...shown]} />
      {shown.length < fitting.length && (
        <div>
          <button className="quiet" onClick={() => setShowsAll(true)}>
            Show {fitting.length - shown.length} more that fit
          </button>
        </div>
      )}
      {tooLarge.length > 0 && (
        <details>
          <summary>{counted(tooLarge.length, 'larger model')}, for more memory or more PCs</summary>
          <div className="row wrap">
            <button className="quiet" onClick={() => goTo({ screen: 'memory' })}>
              Change the memory limit
            </button>
            <button className="quiet" onClick={() => goTo({ screen: 'network' })}>
              Pool memory with other PCs
            </button>
          </div>
          <Rows entries={tooLarge} />
        </details>
      )}
    </>
  );
}

export function Catalogue({ status }: { status: Status }): ReactNode {
  const { offers, error } = useCatalogue(status);
  const [search, setSearch] = useState('');
  const found = offers?.filter((entry) => matches(entry, search)) ?? [];
  const field = (
    <input
      type="search"
      aria-label="Search the chat models"
      placeholder="Search"
      spellCheck={false}
      value={search}
      onChange={({ target }) => setSearch(target.value)}
    />
  );
  return (
    <Card title="Chat models on Hugging Face" actions={field}>
      {error && <ErrorNotice error={error} />}
      {!offers && !error && <p className="muted">Working out what fits…</p>}
      {offers && (search.trim() === '' ? <Groups entries={offers} /> : <Rows entries={found} />)}
      {offers && found.length === 0 && (
        <p className="muted">None of these matches. “Add a model” takes any model’s address.</p>
      )}
      {offers && (
        <p className="small muted">
          Larger models know more, and answer more slowly; people read about 5 tokens a second.{' '}
          {describeSpeeds(offers)} <strong>Untried</strong> means that Stagecoach has been tested
          with that kind of model, but not with its real weights.
        </p>
      )}
    </Card>
  );
}

/** The model that suits this PC best, with a button that fetches it. */
export function Starter({ status }: { status: Status }): ReactNode {
  const { offers, error } = useCatalogue(status);
  const starter = offers?.find((entry) => entry.starter);
  // Moving the memory limit during the download must not offer a second starter.
  const isFetching = useImports(({ tasks }) =>
    (offers ?? []).some(({ source }) => tasks.get(source)?.phase === 'running'),
  );
  const text = !starter
    ? (error?.message ?? 'Working out which chat model suits this PC…')
    : `${starter.title} ${verdictOn(starter)}: ` +
      `${formatSize(starter.download_bytes)} from Hugging Face.` +
      (starter.has_been_run ? '' : ' Stagecoach has not been tested with its real weights.');
  return (
    <>
      <p className="grow heading muted">{text}</p>
      <button
        className="primary"
        disabled={!starter || isFetching}
        onClick={() => starter && addSource(starter.source, undefined, starter.title)}
      >
        Get the starter model
      </button>
    </>
  );
}

/** Where no model suits the PC, the starter is the smallest. */
function verdictOn({ fits, fits_disk: fitsDisk }: CatalogueEntry): string {
  if (fits === 'this_pc' && fitsDisk) return 'is the best chat model that suits this PC';
  const need = fitsDisk ? 'a higher memory limit' : 'more free disk';
  return `is the smallest chat model, and even that needs ${need}`;
}
