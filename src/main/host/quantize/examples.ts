// The owner's example inputs: what a batch takes for the model's task, or files of tensors as a run takes them.
import fs from 'node:fs';
import path from 'node:path';
import { at, groupBy } from '../../../shared/lists.ts';
import type { Tensor, TensorInfo } from '../../../shared/tensor.ts';
import { invalidInput, itemsOf, type Content } from '../../batches/items.ts';
import { payloadOf } from '../../batches/task-work.ts';
import { checkInputs } from '../../engine/run-graph.ts';
import type { GraphManifest } from '../../models/manifest.ts';
import { runWholeJob } from '../../tasks/for-each.ts';
import { checkRequest } from '../../tasks/runner.ts';
import type { TaskJob } from '../../tasks/task.ts';
import { taskOf } from '../../tasks/tasks.ts';
import { readInputs } from '../run.ts';

/** Further examples hardly move a range. */
const MOST_EXAMPLES = 200;

const TENSOR_FILE = /\.(npy|npz|pb|json)$/i;
/** ONNX's test data has a folder for each run, with a file for each input and each output. */
const TEST_DATA = /^(input|output)_(\d+)\.pb$/;

export interface Example {
  /** What to call it in a message. */
  readonly name: string;
  /** Puts it through the job's model. */
  readonly run: (job: TaskJob) => Promise<unknown>;
}

/** At most `MOST_EXAMPLES` of those in the paths, from all over them. `found` counts them all. */
export async function examplesIn(
  paths: readonly string[],
  manifest: GraphManifest,
  signal: AbortSignal,
): Promise<{ examples: Example[]; found: number }> {
  const task = taskOf(manifest);
  // A batch would refuse a JSON file. It does say which path is missing.
  const files = paths.filter((file) => TENSOR_FILE.test(file) && fs.existsSync(file));
  const sources = paths.filter((file) => !files.includes(file)).map((file) => ({ path: file }));
  const items = new Sample<Example>();
  for await (const { input, content } of itemsOf(sources, () => false)) {
    signal.throwIfAborted();
    // Beside a task's pictures or texts, a JSON file is more likely to hold their labels.
    const file = content.kind === 'file' ? content.path : '';
    if (TENSOR_FILE.test(file) && !(task && /\.json$/i.test(file))) files.push(file);
    else items.offer({ name: nameOf(input, content), run: (job) => runItem(job, content) });
  }
  const tensors = new Sample<Example>();
  const declared = manifest.inputs.filter(({ optional }) => !optional);
  const groups = groupsOf(files);
  const sampled = new Sample<string[]>();
  for (const group of groups) sampled.offer(group);
  for (const group of sampled.items) {
    signal.throwIfAborted();
    for (const example of await tensorExamples(group, declared)) tensors.offer(example);
  }
  const all = new Sample<Example>();
  for (const example of [...items.items, ...tensors.items]) all.offer(example);
  const found = items.offered + tensors.offered + groups.length - sampled.items.length;
  return { examples: all.items, found };
}

/** Keeps items at even distances, since a folder's order often goes by subject. */
class Sample<Item> {
  offered = 0;
  private kept: Item[] = [];
  private distance = 1;

  get items(): Item[] {
    const { kept } = this;
    const length = Math.min(kept.length, MOST_EXAMPLES);
    return Array.from({ length }, (_, index) =>
      at(kept, Math.floor((index * kept.length) / length)),
    );
  }

  offer(item: Item): void {
    if (this.offered++ % this.distance === 0) this.kept.push(item);
    if (this.kept.length < 2 * MOST_EXAMPLES) return;
    this.kept = this.kept.filter((_, index) => index % 2 === 0);
    this.distance *= 2;
  }
}

function nameOf(input: unknown, content: Content): string {
  if (content.kind === 'file') return path.basename(content.path);
  return (typeof input === 'string' ? input : JSON.stringify(input)).slice(0, 60);
}

async function runItem(job: TaskJob, content: Content): Promise<unknown> {
  const task = taskOf(job.model.manifest);
  if (!task) {
    const message = `"${job.model.name}" has no task, so it takes only tensors.`;
    throw invalidInput(message, 'Give .npy, .npz, .pb or .json files, or say its task first.');
  }
  const { inputs, parameters } = checkRequest(task, payloadOf(task, content));
  return runWholeJob(task, job, inputs, parameters);
}

/** The files of each example. */
function groupsOf(files: readonly string[]): string[][] {
  const partsOf = (file: string): string[] => TEST_DATA.exec(path.basename(file)) ?? [];
  const inputs = files.filter((file) => partsOf(file)[1] !== 'output');
  const groups = groupBy(inputs, (file) => (partsOf(file)[1] ? path.dirname(file) : file));
  const byPlace = (a: string, b: string): number => Number(partsOf(a)[2]) - Number(partsOf(b)[2]);
  return [...groups.values()].map((group) => group.sort(byPlace));
}

/** A file that stacks examples along a first axis gives one for each row. */
async function tensorExamples(
  files: readonly string[],
  declared: readonly TensorInfo[],
): Promise<Example[]> {
  const name = path.basename(at(files, 0));
  const read = (): Promise<Tensor[]> =>
    readInputs(
      declared,
      files.map((file) => ({ name: '', file })),
    );
  const example = (label: string, get: () => Promise<Tensor[]> | Tensor[]): Example => ({
    name: label,
    async run(job) {
      const inputs = await get();
      checkInputs(declared, inputs);
      return job.run(inputs);
    },
  });
  // A file that can't be read says why when it is run.
  const tensors = await read().catch(() => []);
  const count = tensors[0]?.shape[0] ?? 0;
  const rowShapes = tensors.map((tensor) => rowShapeOf(tensor, declared));
  const isStack =
    count > 0 && tensors.every(({ shape }, index) => shape[0] === count && rowShapes[index]);
  const fits = count === 1 && rowShapes.every((shape) => shape?.[0] === 1);
  if (!isStack || fits) return [example(name, read)];
  const rowOf = (row: number): Tensor[] =>
    tensors.map(({ data, ...tensor }, index) => {
      const bytes = data.length / count;
      const own = data.subarray(row * bytes, (row + 1) * bytes);
      return { ...tensor, shape: rowShapes[index] ?? [], data: own };
    });
  return Array.from({ length: count }, (_, row) => example(`${name}[${row}]`, () => rowOf(row)));
}

/** Undefined unless the tensor has one axis more than its input, or the input's first axis is its batch. */
function rowShapeOf(
  { name, shape }: Tensor,
  declared: readonly TensorInfo[],
): number[] | undefined {
  const wanted = declared.find((input) => input.name === name)?.shape;
  if (wanted?.length === shape.length - 1) return shape.slice(1);
  const isBatch = wanted?.[0] === 1 || /batch|^[nb]$/i.test(String(wanted?.[0]));
  return isBatch ? [1, ...shape.slice(1)] : undefined;
}
