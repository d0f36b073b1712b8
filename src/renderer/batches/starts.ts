// Batches on their way to the host. Once it has one, the batch is the host's, and the status lists it.
import { create } from 'zustand';
import type { Parameters } from '../../shared/bridge.ts';
import { codeOf, StagecoachError } from '../../shared/errors.ts';
import type { ModelSummary } from '../../shared/status.ts';
import { call, desktop } from '../host/bridge.ts';
import {
  discardUpload,
  filesOf,
  randomId,
  refuseOffDisk,
  upload,
  type PickedEntry,
} from '../host/picked.ts';
import { runTask, type TaskOptions, type TaskState } from '../host/task.ts';

const KEEP_HERE = 'keep-batches-here';

/** Whether new batches stay on this PC. It must not lapse with the tab, since their inputs would then leave unasked. */
export const useKeepHere = create<boolean>(() => localStorage.getItem(KEEP_HERE) !== null);
addEventListener('storage', () => useKeepHere.setState(localStorage.getItem(KEEP_HERE) !== null));

export function setKeepHere(isOn: boolean): void {
  if (isOn) localStorage.setItem(KEEP_HERE, 'yes');
  else localStorage.removeItem(KEEP_HERE);
  useKeepHere.setState(isOn);
}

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

function discardUploads(request: Request | undefined): void {
  // The files of one drop share an upload.
  new Set(request?.inputs.map((input) => input.replace(/\/.*/s, ''))).forEach(discardUpload);
}

export function dismissStart({ key, question }: Start): void {
  discardUploads(question);
  change(key, { state: { phase: 'idle' }, question: undefined });
}

function send(key: string, requestOf: (options: TaskOptions) => Promise<Request>): void {
  const work = async (options: TaskOptions): Promise<void> => {
    change(key, { question: undefined });
    const request = await requestOf(options);
    try {
      await call('batch_start', request, options);
    } catch (error) {
      if (codeOf(error) !== 'consent_needed') {
        discardUploads(request);
        throw error;
      }
      change(key, { question: request });
    }
  };
  void runTask(work, (state) => change(key, { state }));
}

/** What a command calls picked files and folders: their paths in the app, and uploads in a browser. */
export async function sourcesOf(
  entries: readonly PickedEntry[],
  options: TaskOptions,
): Promise<string[]> {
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
  const share = useKeepHere.getState() ? false : undefined;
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
