// The token classification task: each token gets a label, and neighbours with one label become an
// entity. The rules are those of transformers' pipeline.
import { z } from 'zod';
import { StagecoachError } from '../../shared/errors.ts';
import { at, greatest, inPortions, sum } from '../../shared/lists.ts';
import type { Entity } from '../../shared/tasks.ts';
import { numbersOf } from '../../shared/tensor-values.ts';
import { runTexts } from './encoder/run-texts.ts';
import { checkClasses, scoresOf } from './scores.ts';
import { hasTask, task, type TaskJob, type WithTask } from './task.ts';
import type { Token } from './text/encodings.ts';

/** Of one text. All streams wait while it is tokenised. */
const MAX_CHARACTERS = 200_000;
/** Of one text, since a large stride makes a window for each few tokens. */
const MAX_WINDOWS = 4096;
/** Unless a request says, windows overlap by a quarter, and by at most this many tokens. */
const USUAL_STRIDE = 128;
/** Short texts share batches, and a request's tokens need not all be in memory at once. */
const CHARACTERS_AT_ONCE = 50_000;

const parametersSchema = z.strictObject({
  aggregation_strategy: z.enum(['none', 'simple', 'first', 'average', 'max']).default('simple'),
  ignore_labels: z.array(z.string()).default(['O']),
  stride: z.int().nonnegative().optional(),
});
type Parameters = z.infer<typeof parametersSchema>;
type Strategy = Parameters['aggregation_strategy'];
type Job = TaskJob<WithTask<'token-classification'>>;

/** A token with its place among the text's tokens, special ones included, and a score for each label. */
interface Scored extends Token {
  readonly index: number;
  readonly scores: readonly number[];
}

/** A token, a word or an entity. */
interface Span {
  readonly label: string;
  readonly score: number;
  readonly tokens: readonly Scored[];
}

const startOf = ({ tokens }: Span): number => tokens[0]?.start ?? 0;
const endOf = ({ tokens }: Span): number => tokens.at(-1)?.end ?? 0;
const meanOf = (values: readonly number[]): number => sum(values) / values.length;

/** Splits a list before each item that doesn't continue the one before it. */
function runsOf<Item>(
  items: readonly Item[],
  continues: (item: Item, before: Item) => boolean,
): Item[][] {
  const runs: Item[][] = [];
  items.forEach((item, index) => {
    if (index > 0 && continues(item, at(items, index - 1))) runs.at(-1)?.push(item);
    else runs.push([item]);
  });
  return runs;
}

function scoresOfWord(word: readonly Scored[], strategy: Strategy): readonly number[] {
  const all = word.map(({ scores }) => scores);
  const first = at(all, 0);
  if (strategy === 'average')
    return first.map((_, label) => meanOf(all.map((scores) => at(scores, label))));
  if (strategy !== 'max') return first;
  return all.reduce((best, scores) => (greatest(scores) > greatest(best) ? scores : best));
}

function spansOf(tokens: readonly Scored[], labels: readonly string[], strategy: Strategy): Span[] {
  const joinsWords = strategy !== 'none' && strategy !== 'simple';
  const words = runsOf(tokens, (token) => joinsWords && token.continuesWord).map((word): Span => {
    const scores = scoresOfWord(word, strategy);
    const score = greatest(scores);
    return { label: at(labels, scores.indexOf(score)), score, tokens: word };
  });
  if (strategy === 'none') return words;
  const tagOf = ({ label }: Span): string => label.replace(/^[BI]-/, '');
  const continues = (word: Span, before: Span): boolean =>
    tagOf(word) === tagOf(before) && !word.label.startsWith('B-');
  return runsOf(words, continues).map((group) => ({
    label: at(group, 0).label.replace(/^[^-]*-/, ''),
    score: meanOf(group.map(({ score }) => score)),
    tokens: group.flatMap((word) => word.tokens),
  }));
}

/** Where windows overlap, the longer of two spans stays, or else the surer one. */
function withoutOverlaps(spans: readonly Span[]): Span[] {
  const lengthOf = (span: Span): number => endOf(span) - startOf(span);
  const kept: Span[] = [];
  for (const span of spans.toSorted((a, b) => startOf(a) - startOf(b))) {
    const last = kept.at(-1);
    if (!last || startOf(span) >= endOf(last)) kept.push(span);
    else if ((lengthOf(span) - lengthOf(last) || span.score - last.score) > 0)
      kept[kept.length - 1] = span;
  }
  return kept;
}

/** Where each window starts. `size` tokens fit in one, and `stride` of them were in the one before. */
function windowsOf(tokenCount: number, size: number, wanted: number | undefined): number[] {
  const stride = wanted ?? Math.min(USUAL_STRIDE, Math.ceil(size / 4));
  if (tokenCount <= size) return tokenCount === 0 ? [] : [0];
  if (stride >= size) {
    const message = `The stride of ${stride} leaves no room in windows of ${size} tokens.`;
    throw new StagecoachError('invalid_request', message, 'Give a smaller one.', 'stride');
  }
  const step = size - stride;
  return Array.from({ length: 1 + Math.ceil((tokenCount - size) / step) }, (_, n) => n * step);
}

async function spansIn(job: Job, texts: string[], parameters: Parameters): Promise<Span[][]> {
  const facts = job.model.manifest.task;
  const { labels } = facts;
  const located = await job.text.tokenizerOf(facts, job.signal).locate(texts);
  const windows = located.flatMap(({ opening, tokens, closing }, text) => {
    const size = facts.max_tokens - opening.length - closing.length;
    const starts = windowsOf(tokens.length, size, parameters.stride);
    if (starts.length > MAX_WINDOWS) {
      const message = `A text would be read in ${starts.length} windows; the limit is ${MAX_WINDOWS}.`;
      throw new StagecoachError('invalid_request', message, 'Give a smaller stride.', 'stride');
    }
    return starts.map((start) => {
      const own = tokens.slice(start, start + size);
      const ids = [...opening, ...own.map(({ id }) => id), ...closing];
      return { text, start, own, skipped: opening.length, ids };
    });
  });
  const found = await runTexts(job, facts, windows, (output, index) => {
    const { start, own, skipped, ids } = at(windows, index);
    const logits = numbersOf(output);
    checkClasses(logits.length / ids.length, labels.length);
    const scored = own.map((token, place): Scored => {
      const from = (skipped + place) * labels.length;
      const scores = scoresOf(logits.slice(from, from + labels.length), 'softmax');
      return { ...token, index: skipped + start + place, scores };
    });
    return spansOf(scored, labels, parameters.aggregation_strategy).filter(
      ({ label }) => !parameters.ignore_labels.includes(label),
    );
  });
  return texts.map((_, text) => {
    const own = found.filter((_spans, index) => at(windows, index).text === text);
    return own.length > 1 ? withoutOverlaps(own.flat()) : own.flat();
  });
}

async function entitiesOf(job: Job, spans: Span[], strategy: Strategy): Promise<Entity[]> {
  const pieces = spans.map(({ tokens }) => tokens.map(({ piece }) => piece));
  const texts =
    strategy === 'none'
      ? pieces.flat()
      : await job.text.tokenizerOf(job.model.manifest.task, job.signal).join(pieces);
  return spans.map((span, index) => {
    const { label, score, tokens } = span;
    const common = { score, word: at(texts, index), start: startOf(span), end: endOf(span) };
    if (strategy !== 'none') return { entity_group: label, ...common };
    return { entity: label, ...common, index: at(tokens, 0).index };
  });
}

export const TOKEN_CLASSIFICATION = task({
  name: 'token-classification',
  takes: 'text',
  input: z.string().max(MAX_CHARACTERS),
  parameters: parametersSchema,
  supports: hasTask('token-classification'),
  describe: (manifest) => ({ label_count: manifest.task.labels.length }),
  async run(job, inputs, parameters) {
    const results: Entity[][] = [];
    for (const texts of inPortions(inputs, ({ length }) => length, CHARACTERS_AT_ONCE))
      for (const spans of await spansIn(job, texts, parameters))
        results.push(await entitiesOf(job, spans, parameters.aggregation_strategy));
    return results;
  },
});
