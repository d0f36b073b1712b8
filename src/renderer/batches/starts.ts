// Batches on their way to the host. Once it has one, the batch is the host's, and the status lists it.
import { create } from 'zustand';
import type { Parameters } from '../../shared/bridge.ts';
import { StagecoachError } from '../../shared/errors.ts';
import type { ModelSummary } from '../../shared/status.ts';
import { call, desktop } from '../host/bridge.ts';
import { filesOf, randomId, refuseOffDisk, upload, type PickedEntry } from '../host/picked.ts';
import { runTask, type TaskOptions, type TaskState } from '../host/task.ts';
import { typedAt } from '../parts/typed.ts';

/** The key of the switch that keeps new batches on this PC. */
export const KEEP_HERE = 'batches/keep-here';

type Request = Parameters<'batch_start'>;

export interface Start {
  readonly key: string;
  readonly model: string;
  readonly title: string;
  readonly state: TaskState;
  /** What is asked of the host again, once the owner has said whether peers may help. */
  readonly question?: Request;
}

export const useStarts = create<{ starts: readonly Start[] }>(() => ({ starts: [] }));

function change(key: string, changes: Partial<Start>): void {
  useStarts.setState(({ starts }) => ({
    starts: starts
      .map((start) => (start.key === key ? { ...start, ...changes } : start))
      .filter(({ state, question }) => state.phase !== 'idle' || question),
  }));
}

export function dismissStart(key: string): void {
  change(key, { state: { phase: 'idle' }, question: undefined });
}

function send(key: string, requestOf: (options: TaskOptions) => Promise<Request>): void {
  const work = async (options: TaskOptions): Promise<void> => {
    change(key, { question: undefined });
    const request = await requestOf(options);
    try {
      await call('batch_start', request, options);
    } catch (error) {
      if (!(error instanceof StagecoachError && error.code === 'consent_needed')) throw error;
      change(key, { question: request });
    }
  };
  void runTask(work, (state) => change(key, { state }));
}

async function sourcesOf(entries: readonly PickedEntry[], options: TaskOptions): Promise<string[]> {
  if (desktop) return entries.map(({ path }) => path || refuseOffDisk());
  // Things of one name can be dropped from a search's results.
  const names = entries.map(({ name }) => name);
  const groups = new Set(names).size === names.length ? [entries] : entries.map((one) => [one]);
  const sources: string[] = [];
  for (const group of groups) {
    const sent = await upload(await filesOf(group), options);
    sources.push(...group.map(({ name }) => `${sent}/${name.replace(/\/$/, '')}`));
  }
  return sources;
}

export function startBatch(
  model: ModelSummary,
  entries: readonly PickedEntry[],
  parameters: Record<string, unknown>,
): void {
  const key = randomId();
  const first = entries[0]?.name.replace(/\/$/, '') ?? '';
  const title = entries.length > 1 ? `${first} and ${entries.length - 1} more` : first;
  const start: Start = { key, model: model.name, title, state: { phase: 'idle' } };
  useStarts.setState(({ starts }) => ({ starts: [start, ...starts] }));
  const share = typedAt(KEEP_HERE) === 'on' ? false : undefined;
  send(key, async (options) => {
    if (model.tasks.length === 0)
      throw new StagecoachError(
        'invalid_request',
        `${model.name} has no task, so it takes tensors and not files.`,
        'Press “Say its task” on this page, then drop them again.',
      );
    return { model: model.name, inputs: await sourcesOf(entries, options), parameters, share };
  });
}

export function answerStart({ key, question }: Start, share: boolean): void {
  if (question) send(key, () => Promise.resolve({ ...question, share }));
}
