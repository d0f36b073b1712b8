// Runs many texts through a graph that takes tokens, in batches of texts of about one length.
import { codeOf, StagecoachError } from '../../../shared/errors.ts';
import { raiseHeapLimit } from '../../../shared/heap-limit.ts';
import { at, greatest } from '../../../shared/lists.ts';
import { numbersOf, tensorOf } from '../../../shared/tensor-values.ts';
import { findTensor, type Tensor, type TensorInfo } from '../../../shared/tensor.ts';
import { mapAhead } from '../../../shared/waiting.ts';
import type { GraphManifest, TextFiles } from '../../models/manifest.ts';
import type { TaskJob } from '../task.ts';
import type { Encoding } from '../text/encodings.ts';

/** With padding. A batch then needs no more memory than one text of the usual greatest length. */
const BATCH_TOKENS = 512;
/** A batch ends before a text that is shorter than this share of its longest. */
const LEAST_FILL = 0.75;
/** Over all inputs of one run. A manifest may be a peer's, and these are made in the host. */
const MAX_FED_VALUES = 2 ** 22;
/** One batch runs, the next waits at the worker, and the last one's output is read. */
const BATCHES_AT_ONCE = 3;
/** Of an output's greatest value. Rounding in float32 gives about 1e-6, and shared scales about 1e-2. */
const TOLERANCE = 1e-4;
const TRIAL_TEXTS = [
  ['Thank you.'],
  ['In 1969, two of the three astronauts walked on the Moon; the third stayed in orbit!'],
] as const;

/** What a manifest says of a model that takes texts. */
export interface TextModel extends TextFiles {
  readonly max_tokens: number;
  readonly output: string;
}

type Job = TaskJob<GraphManifest>;

/** The verdicts of `takesBatches`. The store keeps one object for each manifest. */
const verdicts = new WeakMap<TextModel, boolean>();

/** One input of the graph. Each row has zeros after its tokens. */
function feed({ name, dtype }: TensorInfo, batch: readonly Encoding[], length: number): Tensor {
  const values = new Int32Array(batch.length * length);
  batch.forEach(({ ids, typeIds = [] }, row) => {
    const start = row * length;
    if (name === 'input_ids') values.set(ids, start);
    if (name === 'token_type_ids') values.set(typeIds, start);
    if (name === 'attention_mask') values.fill(1, start, start + ids.length);
    if (name === 'position_ids') values.set([...ids.keys()], start);
  });
  return tensorOf(name, dtype ?? 'int64', [batch.length, length], values);
}

/** How many tokens a text takes up in the graph, which may take only one length. */
function lengthIn(job: Job, { ids }: Encoding): number {
  const fixed = job.model.manifest.inputs.find(({ name }) => name === 'input_ids')?.shape?.[1];
  return Math.max(ids.length, typeof fixed === 'number' ? fixed : 0);
}

/** Gives each text its own row of the output, without the padding. */
async function runBatch(job: Job, model: TextModel, batch: readonly Encoding[]): Promise<Tensor[]> {
  const inputs = job.model.manifest.inputs.filter(({ optional }) => !optional);
  const length = greatest(batch.map((text) => lengthIn(job, text)));
  if (inputs.length * batch.length * length > MAX_FED_VALUES) {
    const message = `"${job.model.name}" would take ${length} tokens in each of ${inputs.length} inputs; the limit is ${MAX_FED_VALUES} in all.`;
    throw new StagecoachError('manifest_invalid', message, 'Use an export for shorter texts.');
  }
  const feeds = inputs.map((info) => feed(info, batch, length));
  const output = findTensor(await job.run(feeds), model.output);
  const rowBytes = output.data.length / batch.length;
  const hasTokens = output.shape.length === 3 && output.shape[1] === length;
  return batch.map(({ ids }, row) => {
    const bytes = hasTokens ? (rowBytes / length) * ids.length : rowBytes;
    const data = output.data.subarray(row * rowBytes, row * rowBytes + bytes);
    const shape = hasTokens ? output.shape.with(1, ids.length) : output.shape;
    return { ...output, shape: shape.length > 1 ? shape.with(0, 1) : shape, data };
  });
}

/**
 * Whether a text gives the same result in a padded batch as alone. Only a trial can tell: a dynamically
 * quantised graph takes its scales from the whole batch, some models see their padding in spite of the
 * mask, and some exports declare a free batch size that they don't have.
 */
async function takesBatches(job: Job, model: TextModel): Promise<boolean> {
  const { inputs } = job.model.manifest;
  if (inputs.some(({ shape, optional }) => !optional && typeof shape?.[0] === 'number'))
    return false;
  const tokenizer = job.text.tokenizerOf(model, job.signal);
  const trial = await tokenizer.encodeAll(TRIAL_TEXTS, model.max_tokens);
  const [short, long] = [at(trial, 0), at(trial, 1)];
  if (short.ids.length === 0 || short.ids.length >= long.ids.length) return false;
  const alone = numbersOf(at(await runBatch(job, model, [short]), 0));
  const batch = await runBatch(job, model, [long, short]).catch((error: unknown) => {
    if (codeOf(error) !== 'runtime_error') throw error;
  });
  if (!batch) return false;
  const padded = numbersOf(at(batch, 1));
  const limit = TOLERANCE * greatest(alone.map(Math.abs));
  // An output of zeros would prove nothing.
  return (
    limit > 0 &&
    padded.length === alone.length &&
    alone.every((value, index) => Math.abs(value - at(padded, index)) <= limit)
  );
}

/** The texts' indexes, longest first, so that the first run shows how much memory the graph needs. */
function batchesOf(lengths: readonly number[]): number[][] {
  const lengthOf = (index: number): number => at(lengths, index);
  const batches: number[][] = [];
  for (const index of [...lengths.keys()].sort((a, b) => lengthOf(b) - lengthOf(a))) {
    const batch = batches.at(-1);
    const length = batch ? lengthOf(at(batch, 0)) : Infinity;
    const fits = batch && (batch.length + 1) * length <= BATCH_TOKENS;
    if (fits && lengthOf(index) >= LEAST_FILL * length) batch.push(index);
    else batches.push([index]);
  }
  return batches;
}

/** `read` gets each text's output as if the text had run alone. The results are in the texts' order. */
export async function runTexts<Result>(
  job: Job,
  model: TextModel,
  texts: readonly Encoding[],
  read: (output: Tensor, index: number) => Result,
): Promise<Result[]> {
  const empty = texts.findIndex(({ ids }) => ids.length === 0);
  if (empty >= 0)
    throw new StagecoachError('invalid_request', `Input ${empty} has no tokens.`, 'Leave it out.');
  const sorted = batchesOf(texts.map((text) => lengthIn(job, text)));
  const savesRuns = sorted.length < texts.length;
  if (savesRuns && !verdicts.has(model)) verdicts.set(model, await takesBatches(job, model));
  const batches = verdicts.get(model) ? sorted : sorted.flat().map((index) => [index]);
  const results = new Array<Result>(texts.length);
  // Each batch leaves its tokens' states behind, about a MiB of them.
  const restoreHeapLimit = batches.length > 1 ? raiseHeapLimit() : undefined;
  await mapAhead(batches, BATCHES_AT_ONCE, async (batch) => {
    const outputs = await runBatch(
      job,
      model,
      batch.map((index) => at(texts, index)),
    );
    batch.forEach((index, row) => (results[index] = read(at(outputs, row), index)));
  }).finally(restoreHeapLimit);
  return results;
}

/** Refuses the inputs that were cut to the model's length if `truncate` is false, and else notes them. */
export function reportCuts(
  job: Job,
  { max_tokens: most }: TextModel,
  texts: readonly Encoding[],
  truncate: boolean | undefined,
  what = 'Input',
): number[] {
  const cut = texts.flatMap(({ isCut }, index) => (isCut ? [index] : []));
  const [first] = cut;
  if (first === undefined) return cut;
  const limit = `the ${most} tokens that "${job.model.name}" reads`;
  if (truncate === false) {
    const message = `${what} ${first} is longer than ${limit}.`;
    throw new StagecoachError('context_exceeded', message, 'Split it.', 'input');
  }
  const which = texts.length === 1 ? 'The text was' : `${cut.length} of ${texts.length} texts were`;
  job.note(`${which} cut to ${limit}.`);
  return cut;
}
