// The two ways in which several sequences' steps share one run of a graph.
import { makeFeed, positionFor } from '../shared/decoder/feeds.ts';
import type { DecoderLayout, FeedInfo } from '../shared/decoder/layout.ts';
import { HIDDEN_STATE, invalidStep, type Step } from '../shared/decoder/step.ts';
import { LOGIT_ROWS } from '../shared/kernels.ts';
import { at, sum } from '../shared/lists.ts';
import { tensorOf } from '../shared/tensor-values.ts';
import { findTensor, tokensOf, type Tensor } from '../shared/tensor.ts';
import { logitRowsOf, needsHead } from './head.ts';

export interface Batch {
  /** The graph's inputs, but for its state. */
  readonly inputs: readonly Tensor[];
  /** One step's share of one of the graph's outputs. */
  shareOf(output: Tensor, step: number): Tensor;
}

/** Steps of one length, as the rows of the batch axis. */
export function stacked({ inputs, feeds, logits }: DecoderLayout, steps: readonly Step[]): Batch {
  const first = at(steps, 0);
  const logitRows = logits ? logitRowsOf(first) : 1;
  return {
    inputs: [
      ...inputs.map((name) => joined(steps, name, 0)),
      ...feeds.map((feed) => {
        const positions = steps.map((step) => positionFor(feed, step));
        return makeFeed(feed, positions, first.length, logitRows);
      }),
    ],
    shareOf(output, step) {
      if (steps.length === 1) return output;
      const rowBytes = output.data.length / steps.length;
      const data = output.data.subarray(step * rowBytes, (step + 1) * rowBytes);
      return { ...output, shape: output.shape.with(0, 1), data };
    },
  };
}

/** Steps of any lengths, one after another on the axis of the tokens. Only our own attention takes that. */
export function packed({ inputs, feeds, logits }: DecoderLayout, steps: readonly Step[]): Batch {
  const lengths = steps.map(({ length }) => length);
  const logitCounts = steps.map((step) => (needsHead(step) ? logitRowsOf(step) : 0));
  const logitRows: number[] = [];
  let end = 0;
  steps.forEach(({ length, tensors }, step) => {
    const misfit = inputs.find((name) => findTensor(tensors, name).shape[1] !== length);
    if (misfit) throw invalidStep(`"${misfit}" does not have the step's ${length} tokens.`);
    end += length;
    for (let row = end - Math.min(at(logitCounts, step), length); row < end; row++)
      logitRows.push(row);
  });
  const positionsFor = (feed: FeedInfo): number[] =>
    steps.flatMap((step) => {
      const first = positionFor(feed, step);
      return Array.from({ length: step.length }, (_, token) => first + token);
    });
  return {
    inputs: [
      ...inputs.map((name) => joined(steps, name, 1)),
      ...feeds.map((feed) => tensorOf(feed.name, feed.dtype, [1, end], positionsFor(feed))),
      ...(logits ? [tensorOf(LOGIT_ROWS, 'int32', [logitRows.length], logitRows)] : []),
    ],
    shareOf(output, step) {
      if (steps.length === 1) return output;
      const counts = output.name === logits || output.name === HIDDEN_STATE ? logitCounts : lengths;
      return tokensOf(output, sum(counts.slice(0, step)), at(counts, step));
    },
  };
}

/** Joins the steps' tensors of one name along an axis. */
function joined(steps: readonly Step[], name: string, axis: number): Tensor {
  const parts = steps.map(({ tensors }) => findTensor(tensors, name));
  const first = at(parts, 0);
  if (parts.length === 1) return first;
  const kindOf = ({ dtype, shape }: Tensor): string =>
    [dtype, shape[0], ...shape.slice(axis + 1)].join();
  if (first.shape[0] !== 1 || parts.some((part) => kindOf(part) !== kindOf(first)))
    throw invalidStep(`The steps of a batch differ in the size of "${name}".`);
  const shape = first.shape.with(axis, sum(parts.map((part) => at(part.shape, axis))));
  return { ...first, shape, data: Buffer.concat(parts.map(({ data }) => data)) };
}
