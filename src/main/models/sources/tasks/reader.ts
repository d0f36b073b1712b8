import type { TaskSettings } from '../../../../shared/task-settings.ts';
import type { TensorInfo } from '../../../../shared/tensor.ts';
import type { ManifestTask } from '../../tasks/task.ts';
import type { Job } from '../job.ts';

/** The model can't do a task. The message is the reason, as the rest of a sentence. */
export class Unserved extends Error {}

/** What tells a graph's task. */
export interface Clues {
  readonly job: Job;
  /** The model's main file. Its other files lie near it. */
  readonly file: string;
  readonly inputs: readonly TensorInfo[];
  readonly outputs: readonly TensorInfo[];
  /** Its config.json; empty without one. */
  readonly config: Readonly<Record<string, unknown>>;
  /** The first of the config's `architectures`; empty without one. */
  readonly architecture: string;
  /** What the owner has said, which goes before what the files say. */
  readonly said?: TaskSettings;
}

/** Reads one task's facts from a model's files. */
export interface TaskReader {
  readonly name: ManifestTask['name'];
  /** Whether the model's own files say that this is its task. Only one reader may say so. */
  readonly recognizes: (clues: Clues) => boolean | Promise<boolean>;
  /** Throws `Unserved` if the graph or its files don't suit the task. */
  readonly read: (clues: Clues) => Promise<ManifestTask>;
}
