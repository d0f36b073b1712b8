import type { TaskSettings } from '../../../../shared/task-settings.ts';
import type { TensorInfo } from '../../../../shared/tensor.ts';
import type { Embedding } from '../../manifest.ts';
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
  /** Of a stored model whose task is said anew: what it had. It fills in what no file gives now. */
  readonly earlier?: ManifestTask | Embedding;
  /** The settings that were said then, and are left out now. What they made of `earlier` doesn't hold. */
  readonly withdrawn?: readonly (keyof TaskSettings)[];
}

/** Reads one task's facts from a model's files. */
export interface TaskReader {
  readonly name: ManifestTask['name'];
  /** Whether the model's own files say that this is its task. Only one reader may say so. */
  readonly recognizes: (clues: Clues) => boolean | Promise<boolean>;
  /** Throws `Unserved` if the graph or its files don't suit the task. */
  readonly read: (clues: Clues) => Promise<ManifestTask>;
}

/** The output that the owner names, or else the first that has one of the `usual` names, or the only one. */
export function outputOf({ outputs, said }: Clues, usual: readonly string[]): TensorInfo {
  const wanted = said?.output === undefined ? usual : [said.output];
  const named = outputs.find(({ name }) => wanted.includes(name));
  const [only, other] = said?.output === undefined ? outputs : [];
  const output = named ?? (other ? undefined : only);
  if (output) return output;
  const names = outputs.map(({ name }) => `"${name}"`).join(', ');
  throw new Unserved(`its graph has no output "${wanted.join('" or "')}", but ${names}`);
}
