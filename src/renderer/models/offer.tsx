// What the catalogue and the other programs' models share: a list of things that one click adds.
import { useEffect, useState, type ReactNode } from 'react';
import type { Result } from '../../shared/bridge.ts';
import { asStagecoachError, type ErrorBody } from '../../shared/errors.ts';
import { call } from '../host/bridge.ts';
import { goTo } from '../navigation.ts';
import { ProgressLine } from '../parts/task-report.tsx';
import { ignoreSecondClick } from './import-list.tsx';
import { addSource, useImports } from './imports.ts';
import './offers.css';

type Listing = 'catalogue' | 'discover';

/** The last answers, so that a screen that is opened again doesn't start empty. */
const latest: { [Name in Listing]?: Result<Name> } = {};

/** Asks the host for a list, and again whenever `basis` changes. It is undefined until the first answer. */
export function useOffers<Name extends Listing>(
  command: Name,
  basis: unknown,
): { offers?: Result<Name>; error?: ErrorBody; isFresh: boolean } {
  const key = JSON.stringify(basis);
  const [answer, setAnswer] = useState<{ key: string; error?: ErrorBody }>();
  useEffect(() => {
    const outdated = new AbortController();
    const { signal } = outdated;
    call<Listing>(command, {}, { signal }).then(
      (offers) => {
        Object.assign(latest, { [command]: offers });
        setAnswer({ key });
      },
      (error: unknown) => {
        if (!signal.aborted) setAnswer({ key, error: asStagecoachError(error).toBody() });
      },
    );
    return () => outdated.abort();
  }, [command, key]);
  return { offers: latest[command], error: answer?.error, isFresh: answer?.key === key };
}

export function OfferList({ children }: { children: ReactNode }): ReactNode {
  return (
    <ul className="offer-list" onClickCapture={ignoreSecondClick}>
      {children}
    </ul>
  );
}

interface OfferProperties {
  readonly source: string;
  readonly title: string;
  /** Beside the title. */
  readonly badge?: ReactNode;
  /** The name under which it has been added. */
  readonly added: string | null;
  /** The button's text, and its name for a screen reader. Without it, the model can't be added. */
  readonly action?: readonly [text: string, label: string];
  /** Beside the button. */
  readonly verdict?: ReactNode;
  readonly children: ReactNode;
}

export function Offer(properties: OfferProperties): ReactNode {
  const { source, title, badge, added, action, verdict, children } = properties;
  const task = useImports(({ tasks }) => tasks.get(source));
  const isAsked = useImports(({ imports }) => imports.get(source)?.question !== undefined);
  // An import's own card, with its question and its Cancel, is at the top of the screen.
  useEffect(() => {
    if (isAsked) document.querySelector('main')?.scrollTo({ top: 0 });
  }, [isAsked]);
  const button =
    task?.phase === 'running' ? (
      <button className="small" aria-label={`Stop adding ${title}`} onClick={task.cancel}>
        Stop
      </button>
    ) : added !== null ? (
      <button
        className="small quiet"
        aria-label={`Added: open ${added}`}
        onClick={() => goTo({ screen: 'models', model: added })}
      >
        Added
      </button>
    ) : (
      action && (
        <button
          className="small"
          aria-label={action[1]}
          onClick={() => addSource(source, undefined, title)}
        >
          {action[0]}
        </button>
      )
    );
  return (
    <li aria-label={title}>
      <div className="about">
        <p>
          <strong>{title}</strong> {badge}
        </p>
        {children}
        {task?.phase === 'running' && (
          <ProgressLine progress={task.progress ?? { text: 'Reading' }} />
        )}
        {task?.phase === 'failed' && <p className="small failure">{task.error.message}</p>}
      </div>
      {verdict && <div className="verdict">{verdict}</div>}
      <div className="action">{button}</div>
    </li>
  );
}
