// Each model's latest run of its task. It goes on, and its result stays, while other screens are open.
import { create } from 'zustand';
import { MIB } from '../../shared/sizes.ts';
import type { ModelSummary } from '../../shared/status.ts';
import type {
  MediaFile,
  Preview,
  Ranking,
  TaskInput,
  TaskName,
  TaskResult,
} from '../../shared/tasks.ts';
import { call, desktop } from '../host/bridge.ts';
import { upload } from '../host/picked.ts';
import { runTask, type TaskOptions, type TaskState } from '../host/task.ts';
import { parametersOf } from './parameters.ts';

/** A browser sends a larger file in parts, with progress. */
const MOST_BYTES_IN_CALL = 4 * MIB;

/** An input as the page holds it. */
type Given<Name extends TaskName> = Name extends 'text-ranking'
  ? Ranking
  : MediaFile extends TaskInput<Name>
    ? File
    : string;

export interface Run<Name extends TaskName = TaskName> {
  readonly state: TaskState;
  readonly inputs: readonly Given<Name>[];
  /** One for each input, once the run has worked. */
  readonly results: readonly TaskResult<Name>[];
  readonly notes: readonly string[];
  readonly seconds?: number;
  /** Of a picture, once the host has decoded it. */
  readonly preview?: Preview;
}

const NOT_RUN = { state: { phase: 'idle' }, inputs: [], results: [], notes: [] } as const;

const useRuns = create<Partial<Record<string, Run>>>(() => ({}));

export function useRun<Name extends TaskName>({ id }: ModelSummary): Run<Name> {
  return (useRuns((runs) => runs[id]) ?? NOT_RUN) as Run<Name>;
}

const isAnyRunning = (runs: Partial<Record<string, Run>>): boolean =>
  Object.values(runs).some((run) => run?.state.phase === 'running');

export const useIsRunningTask = (): boolean => useRuns(isAnyRunning);

async function mediaFileOf(file: File, options: TaskOptions): Promise<MediaFile> {
  const path = desktop?.pathOf(file);
  if (path) return { path };
  if (desktop ?? file.size <= MOST_BYTES_IN_CALL) return new Uint8Array(await file.arrayBuffer());
  return { path: `${await upload([{ file, relativePath: file.name }], options)}/${file.name}` };
}

/** Does the model's task with the choices in its form. It replaces a run that is under way. */
export function startRun(model: ModelSummary, inputs: readonly Given<TaskName>[]): void {
  const earlier = useRuns.getState()[model.id];
  if (earlier?.state.phase === 'running') earlier.state.cancel();
  const [first] = inputs;
  const preview = earlier?.inputs[0] === first ? earlier?.preview : undefined;
  let run = { ...NOT_RUN, inputs, preview } as Run;
  useRuns.setState({ [model.id]: run });
  const change = (changes: Partial<Run>): void => {
    if (useRuns.getState()[model.id] !== run) return;
    run = { ...run, ...changes };
    useRuns.setState({ [model.id]: run });
  };
  const work = async (options: TaskOptions): Promise<void> => {
    const startMs = performance.now();
    const parameters = parametersOf(model);
    if (model.task?.takes === 'picture' && first instanceof File && !preview)
      change({
        preview: await call(
          'picture_preview',
          { file: await mediaFileOf(first, options) },
          options,
        ),
      });
    const sent: unknown[] = [];
    for (const input of inputs)
      sent.push(input instanceof File ? await mediaFileOf(input, options) : input);
    const request = { model: model.name, inputs: sent, parameters };
    const { results, notes } = await call('task', request, options);
    change({ results, notes, seconds: (performance.now() - startMs) / 1000 });
  };
  void runTask(work, (state) => change({ state }));
}
