// What a task is, and what it works with.
import { z } from 'zod';
import type { Progress } from '../../shared/status.ts';
import type {
  MediaFile,
  TaskInput,
  TaskName,
  TaskResult,
  TaskSummary,
} from '../../shared/tasks.ts';
import type { Tensor } from '../../shared/tensor.ts';
import type { Engine } from '../engine/engine.ts';
import type { Blobs } from '../models/blobs.ts';
import { isGraph, type GraphManifest, type Manifest, type Model } from '../models/manifest.ts';
import type { TaskNamed } from '../models/tasks/task.ts';
import type { Route } from '../placement/route.ts';
import type { MediaProgram } from './media/media-program.ts';
import type { TextProgram } from './text/text-program.ts';

/** Of one request. */
export const MAX_INPUTS = 2048;

/** The host's services that tasks use. */
export interface TaskTools {
  readonly blobs: Blobs;
  readonly text: TextProgram;
  readonly media: MediaProgram;
  readonly engine: Engine;
}

/** One request of a task. */
export interface TaskJob<Kind extends Manifest = Manifest> extends TaskTools {
  readonly model: Model<Kind>;
  /** Also aborts when the request has failed, so that what is left of it stops. */
  readonly signal: AbortSignal;
  readonly onProgress: (progress: Progress) => void;
  /** Runs `work` on a route of the model. After a loss, it is called again with another route. */
  readonly use: <Value>(work: (route: Route) => Promise<Value>) => Promise<Value>;
  /** Runs a graph or a stage graph once, and gives all its outputs. */
  readonly run: (inputs: readonly Tensor[]) => Promise<readonly Tensor[]>;
  /** Tells the user something beside the results. */
  readonly note: (text: string) => void;
}

export interface Task<
  Name extends TaskName = TaskName,
  Kind extends Manifest = Manifest,
  Parameters = unknown,
> {
  /** Hugging Face's. */
  readonly name: Name;
  readonly takes: TaskSummary['takes'];
  readonly input: z.ZodType<TaskInput<Name>>;
  /** By Hugging Face's names. A strict object, so that no parameter is ignored in silence. */
  readonly parameters: z.ZodType<Parameters>;
  supports(manifest: Manifest): manifest is Kind;
  /** For a task whose input is more than one text: what the texts of a command line mean. */
  inputsOf?(texts: readonly string[]): TaskInput<Name>[];
  /** What its form in the window must know of a model. */
  describe?(manifest: Kind): Omit<TaskSummary, 'name' | 'takes'>;
  /** Gives a result for each input, or throws if any input fails. */
  run(
    job: TaskJob<Kind>,
    inputs: readonly TaskInput<Name>[],
    parameters: Parameters,
  ): Promise<TaskResult<Name>[]>;
}

/** Only infers the types. */
export function task<Name extends TaskName, Kind extends Manifest, Parameters>(
  definition: Task<Name, Kind, Parameters>,
): Task<Name, Kind, Parameters> {
  return definition;
}

export type WithTask<Name extends TaskName> = GraphManifest & { task: TaskNamed<Name> };

/** TypeScript puts off a call that returns a plain function, and `task` could then not infer from it. */
type Guard<Kind extends Manifest> = ((manifest: Manifest) => manifest is Kind) & {
  readonly name: string;
};

/** The `supports` of a task that a graph's manifest names. */
export function hasTask<Name extends TaskName>(name: Name): Guard<WithTask<Name>> {
  return (manifest): manifest is WithTask<Name> =>
    isGraph(manifest) && manifest.task?.name === name;
}

/** The `input` of a task that takes a picture or a sound. JSON can't make one: see `payload.ts`. */
export const mediaFileSchema: z.ZodType<MediaFile> = z.union(
  [z.instanceof(Uint8Array), z.strictObject({ path: z.string().min(1) })],
  'expected a file',
);
