import { useState, type ReactNode } from 'react';
import { PEERS_SEE_INPUTS, type BatchSummary } from '../../shared/batches.ts';
import { sum } from '../../shared/lists.ts';
import type { ModelSummary, Status } from '../../shared/status.ts';
import { call } from '../host/bridge.ts';
import { pickedByChooser } from '../host/picked.ts';
import { useTask } from '../host/task.ts';
import { goTo } from '../navigation.ts';
import { OnceButton } from '../parts/button.tsx';
import { ConfirmButton } from '../parts/dialog.tsx';
import { DeviceBadge } from '../parts/figures.tsx';
import { FileButton, Switch } from '../parts/inputs.tsx';
import { Card } from '../parts/layout.tsx';
import { Pager } from '../parts/pager.tsx';
import { reveal } from '../parts/reveal.ts';
import { ErrorNotice, TaskReport } from '../parts/task-report.tsx';
import { counted, formatFraction, formatMoment, formatTimeLeft } from '../parts/words.ts';
import { parametersOf, useChoice } from '../tasks/parameters.ts';
import './batches.css';
import { ResultsDialog, saveResults } from './results.tsx';
import {
  answerStart,
  dismissStart,
  setKeepHere,
  startBatch,
  useKeepHere,
  useStarts,
  type Start,
} from './starts.ts';

const BATCHES_PER_PAGE = 5;

const TONES = { running: 'busy', done: 'good', failed: 'bad', stopped: '' };

const INPUTS = {
  picture: 'a folder of pictures',
  sound: 'a folder of recordings',
  text: 'a .txt or .jsonl file with a text on each line, or a folder of texts,',
  ranking: 'a .jsonl file with a "query" and its "documents" on each line',
};

function StartRow({ start }: { start: Start }): ReactNode {
  const { title, model, state, question } = start;
  return (
    <div
      key={state.phase}
      ref={reveal}
      className="stack tight"
      role="group"
      aria-label={`Starting ${title}`}
    >
      <div className="row">
        <strong className="grow">
          {title} {state.phase === 'failed' ? 'was not started' : `on ${model}`}
        </strong>
        {state.phase === 'failed' && (
          <OnceButton onClick={() => dismissStart(start)}>Dismiss</OnceButton>
        )}
      </div>
      <TaskReport state={state} doing="Starting" />
      {question && (
        <div className="notice stack tight" role="alert">
          <p>{PEERS_SEE_INPUTS}</p>
          <p className="small">
            Once you share one, later batches are shared without this question.
          </p>
          <div className="row wrap">
            <OnceButton onClick={() => answerStart(start, false)}>Keep it on this PC</OnceButton>
            <OnceButton onClick={() => answerStart(start, true)}>Share it</OnceButton>
            <OnceButton onClick={() => dismissStart(start)}>Don’t start it</OnceButton>
          </div>
        </div>
      )}
    </div>
  );
}

function describeProgress({ state, done, total, seconds_left: left }: BatchSummary): string {
  if (state === 'done') return `Done: ${counted(done, 'item')}`;
  if (total === null) return state === 'running' ? 'Counting the items' : 'Stopped';
  const count = `${done.toLocaleString('en')} of ${counted(total, 'item')}`;
  if (state !== 'running') return `${state === 'failed' ? 'Failed' : 'Stopped'} after ${count}`;
  return left === null ? count : `${count} · ${formatTimeLeft(left)} left`;
}

function Shares({ shares, state }: BatchSummary): ReactNode {
  const all = sum(shares.map(({ done }) => done));
  if (all === 0) return null;
  return (
    <ul className="shares small" aria-label="Who did how much">
      {shares.map(({ peer, device, done, per_s: rate }, index) => (
        <li key={index}>
          <DeviceBadge device={device} /> {peer ?? 'This PC'}{' '}
          <span className="muted">
            {done.toLocaleString('en')} ({formatFraction(done / all)})
            {state === 'running' && rate > 0 && `, ${formatRate(rate)}`}
          </span>
        </li>
      ))}
    </ul>
  );
}

function formatRate(perSecond: number): string {
  const [count, unit] = perSecond < 1 ? [perSecond * 60, 'minute'] : [perSecond, 'second'];
  return `${count.toLocaleString('en', { maximumSignificantDigits: 2 })} a ${unit}`;
}

function BatchRow({ batch, hasModel }: { batch: BatchSummary; hasModel: boolean }): ReactNode {
  const { id, title, model, state, total, done, failed } = batch;
  const [changing, saving] = [useTask(), useTask()];
  const [shown, setShown] = useState<'all' | 'failed'>();
  const isRunning = state === 'running';
  const isOfApi = batch.task.startsWith('/');
  const tone = state === 'done' && failed === done ? 'bad' : TONES[state];
  const turn = (): void =>
    changing.start((options) => call(isRunning ? 'batch_cancel' : 'batch_resume', { id }, options));
  return (
    <div className="stack tight" role="group" aria-label={`Batch ${title}`}>
      <div className="row wrap">
        <p className="grow heading">
          <strong>{title}</strong>{' '}
          <span className="small muted">
            {formatMoment(batch.created_at)} · {batch.shared ? 'Peers may help' : 'On this PC only'}
            {isOfApi && ' · From the API'}
          </span>{' '}
          {hasModel && (
            <button className="quiet small" onClick={() => goTo({ screen: 'models', model })}>
              {model}
            </button>
          )}
        </p>
        <OnceButton isBusy={done === 0} onClick={() => setShown('all')}>
          Results
        </OnceButton>
        <OnceButton
          isBusy={done === 0 || saving.isRunning}
          onClick={() => saving.start((options) => saveResults(batch, options))}
        >
          Save
        </OnceButton>
        {(isRunning || (state !== 'done' && !isOfApi)) && (
          <OnceButton isBusy={changing.isRunning} onClick={turn}>
            {isRunning ? 'Cancel' : 'Resume'}
          </OnceButton>
        )}
        <ConfirmButton
          label="Delete"
          question={`Delete the batch ${title}?`}
          consequence={`${isRunning ? 'It stops. ' : ''}The results that Stagecoach keeps of it are deleted${batch.task === 'text-to-speech' ? ', with their sound files' : ''}. Your own files, and results that you have saved, are not touched.`}
          onConfirm={() => changing.start(() => call('batch_delete', { id }))}
        />
      </div>
      {state !== 'done' && (
        <progress aria-label={title} value={total ? done / total : isRunning ? undefined : 0} />
      )}
      <p className="row wrap small">
        <span className={`dot ${tone}`} />
        <span>{describeProgress(batch)}</span>
        {failed > 0 && (
          <button className="quiet small warning" onClick={() => setShown('failed')}>
            {failed.toLocaleString('en')} failed
          </button>
        )}
      </p>
      <Shares {...batch} />
      {batch.notes.map((note) => (
        <p key={note} className="small muted">
          {note}
        </p>
      ))}
      {batch.error && <ErrorNotice error={batch.error} />}
      <TaskReport state={changing.state} />
      <TaskReport state={saving.state} doing="Collecting the results" />
      {shown && <ResultsDialog batch={batch} first={shown} onClose={() => setShown(undefined)} />}
    </div>
  );
}

function NewBatch({ model, status }: { model: ModelSummary; status: Status }): ReactNode {
  const keepsHere = useKeepHere();
  const [prompt, setPrompt] = useChoice(model, 'prompt');
  const kind = model.task?.name === 'text-ranking' ? 'ranking' : (model.task?.takes ?? 'text');
  const start = (files: readonly File[]): void =>
    startBatch(model, pickedByChooser(files).entries, parametersOf(model));
  return (
    <div className="stack tight">
      <div className="row wrap">
        <p className="grow heading muted">
          Drop {INPUTS[kind]} on this page to run them all. A batch goes on when you leave.
        </p>
        <div className="row wrap">
          <FileButton label="Run on a folder…" picks="folder" onPick={start} />
          <FileButton label="Run on files…" picks="files" onPick={start} />
        </div>
      </div>
      {!model.task && (
        <input
          aria-label="What to ask of each item"
          placeholder="What to ask of each item, such as “Summarise this.” Optional."
          value={prompt}
          onChange={({ target }) => setPrompt(target.value)}
        />
      )}
      {status.network && !model.private && (
        <label className="row">
          <Switch label="Keep new batches on this PC" isOn={keepsHere} onChange={setKeepHere} />
          <span>
            Keep new batches on this PC{' '}
            <span className="small muted">so that no peer sees their inputs.</span>
          </span>
        </label>
      )}
    </div>
  );
}

/** One model's batches and the way to start one; or, without a model, all batches. */
export function BatchList({ model, status }: { model?: ModelSummary; status: Status }): ReactNode {
  const isListed = (one: { model: string }): boolean => !model || one.model === model.name;
  const starts = useStarts().starts.filter(isListed);
  const batches = status.batches.filter(isListed);
  const [wantedPage, setPage] = useState(0);
  const pages = Math.ceil(batches.length / BATCHES_PER_PAGE);
  const page = starts.length > 0 ? 0 : Math.min(wantedPage, pages - 1);
  const canStart = model !== undefined && model.tasks.length > 0;
  if (!canStart && starts.length + batches.length === 0) return null;
  return (
    <Card
      title="Batches"
      actions={<Pager noun="batches" index={page} count={pages} onChange={setPage} />}
    >
      <div className="options batches">
        {canStart && <NewBatch model={model} status={status} />}
        {starts.map((start) => (
          <StartRow key={start.key} start={start} />
        ))}
        {batches.slice(page * BATCHES_PER_PAGE, (page + 1) * BATCHES_PER_PAGE).map((batch) => (
          <BatchRow key={batch.id} batch={batch} hasModel={!model} />
        ))}
      </div>
    </Card>
  );
}
