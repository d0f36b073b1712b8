import type { ReactNode } from 'react';
import {
  shownAnswerOf,
  type AnswerSoFar,
  type Measures,
  type Turn,
} from '../../shared/conversations.ts';
import { goTo } from '../navigation.ts';
import { CopyButton } from '../parts/copy.tsx';
import { DeviceBadge } from '../parts/figures.tsx';
import { Pager } from '../parts/pager.tsx';
import { ErrorNotice, ProgressLine } from '../parts/task-report.tsx';
import { counted, formatDuration } from '../parts/words.ts';
import { Markdown } from './markdown.tsx';
import { QuestionPictures } from './pictures.tsx';

function describeMeasures(measures: Measures): string {
  const { ttft_ms: firstTokenMs, tokens_per_s: speed } = measures;
  const { cached_tokens: cached = 0, accepted_tokens: accepted = 0 } = measures;
  const figures = [
    `${formatDuration(firstTokenMs / 1000)} to first token`,
    speed !== null && `${speed.toFixed(1)} tokens/s`,
    counted(measures.output_tokens, 'token'),
    accepted > 0 && `${counted(accepted, 'draft token')} accepted`,
    cached > 0 && `${counted(cached, 'earlier token')} reused`,
    measures.finish_reason === 'length' && 'cut off at the length limit',
  ];
  return figures.filter(Boolean).join(' · ');
}

function Route({ model, route }: { model: string; route: Measures['route'] }): ReactNode {
  return (
    <p className="route">
      {model}:{' '}
      {route.map(({ name, device, peer }, index) => (
        <span key={index}>
          {index > 0 && ' → '}
          <DeviceBadge device={device} /> <bdi>{peer ?? 'This PC'}</bdi> ({name})
        </span>
      ))}
    </p>
  );
}

interface Properties {
  readonly chatId: string;
  readonly turn: Turn;
  /** Given while it is being answered. */
  readonly soFar: AnswerSoFar | undefined;
  readonly onShow: (answer: number) => void;
  readonly onAskAgain: (() => void) | undefined;
}

/** A question, one of its answers, and how that was made. */
export function Exchange({ chatId, turn, soFar, onShow, onAskAgain }: Properties): ReactNode {
  const newest = turn.earlier_answers?.length ?? 0;
  const index = Math.min(turn.shown ?? newest, newest);
  const growing = index === newest ? soFar : undefined;
  const { model, reasoning, answer, measures, error } = { ...shownAnswerOf(turn), ...growing };
  const progress = growing && (growing.progress ?? { text: 'Reading your message' });
  return (
    <article className="stack" aria-busy={progress !== undefined}>
      {turn.pictures && <QuestionPictures id={chatId} pictures={turn.pictures} />}
      {turn.question !== '' && <p className="question">{turn.question}</p>}
      {reasoning && (
        <details className="reasoning" open={answer === ''}>
          <summary>{progress && answer === '' ? 'Thinking…' : 'Thoughts'}</summary>
          <p className="muted">{reasoning}</p>
        </details>
      )}
      {answer !== '' && <Markdown text={answer} />}
      {progress && answer === '' && !reasoning && <ProgressLine progress={progress} />}
      {error && <ErrorNotice error={error} />}
      {error?.code === 'no_chat_template' && (
        <p>
          <button onClick={() => goTo({ screen: 'models', model })}>Have it continue a text</button>
        </p>
      )}
      {(!progress || newest > 0) && (
        <footer className="small muted">
          <div className="row">
            <Pager noun="answer" index={index} count={newest + 1} onChange={onShow} />
            <p className="grow">
              {measures ? describeMeasures(measures) : !error && !progress && 'Stopped'}
            </p>
            {answer !== '' && !progress && <CopyButton className="quiet" text={answer} />}
            {onAskAgain && (
              <button className="quiet" onClick={onAskAgain}>
                Ask again
              </button>
            )}
          </div>
          {measures && <Route model={model} route={measures.route} />}
        </footer>
      )}
    </article>
  );
}
