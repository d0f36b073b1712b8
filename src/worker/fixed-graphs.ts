import { makeFixedFeed, type Chunk } from '../shared/decoder/fixed-feeds.ts';
import type { DecoderLayout, FixedLayout } from '../shared/decoder/layout.ts';
import { isRecurrent } from '../shared/decoder/state.ts';
import { HIDDEN_STATE, invalidStep } from '../shared/decoder/step.ts';
import { at } from '../shared/lists.ts';
import { describeTensor, findTensor, tokensOf, type Tensor } from '../shared/tensor.ts';
import type { Session } from './runtime/session.ts';
import { runWithState, type RunRows, type State } from './state/state.ts';

/** Runs a step of any length through graphs that each take a fixed number of tokens. */
export function runInFixedChunks(
  { context, state, outputs, logits }: DecoderLayout,
  { chunks, feeds, cache_writer: writer }: FixedLayout,
  states: readonly State[],
  sessions: readonly Session[],
): RunRows {
  if (sessions.length !== chunks.length)
    throw invalidStep(`The layout has ${chunks.length} chunks for ${sessions.length} graphs.`);
  // Padding tokens would stay in a recurrent state, so a stage that has one runs only full chunks.
  const mayPad = !state.some(isRecurrent);
  const chunkFor = (left: number): number =>
    mayPad
      ? Math.min(Math.max(...chunks), ...chunks.filter((size) => size >= left))
      : Math.max(1, ...chunks.filter((size) => size <= left));

  return async (rows, inputs, signal) => {
    const { slot, position, length, long } = at(rows, 0);
    const odd = inputs.find(({ shape }) => shape[0] !== 1 || shape[1] !== length);
    if (odd) {
      throw invalidStep(`"${odd.name}" is ${describeTensor(odd)} in a step of ${length} tokens.`);
    }
    const results: Tensor[][] = [];
    let ofHead: Tensor[] = [];
    // A stage that holds only the head needs only the last token.
    let done = state.length === 0 && outputs.length === 0 ? length - 1 : 0;
    while (done < length) {
      signal?.throwIfAborted();
      const tokens = chunkFor(length - done);
      const row = { slot, position: position + done, length: Math.min(tokens, length - done) };
      const chunk: Chunk = { ...row, long, tokens, context, writer };
      const tensors = [
        ...inputs.map((input) => padded(tokensOf(input, done, row.length), tokens)),
        ...feeds.map((feed) => makeFixedFeed(feed, chunk)),
      ];
      const session = at(sessions, chunks.indexOf(tokens));
      const produced = await runWithState(states, [row], tensors, (all, bound) =>
        session.run(all, signal, bound),
      );
      const unpadded = (tensor: Tensor): Tensor => tokensOf(tensor, 0, row.length);
      results.push(outputs.map((name) => unpadded(findTensor(produced, name))));
      ofHead = produced
        .filter(({ name }) => name === logits || name === HIDDEN_STATE)
        .map(unpadded);
      done += row.length;
    }
    const joined = outputs.map((_, index) => join(results.map((result) => at(result, index))));
    return [...joined, ...ofHead];
  };
}

/** Pads with the last token, whose results are as finite, and in the same range, as a real one's. */
function padded(tensor: Tensor, tokens: number): Tensor {
  const held = at(tensor.shape, 1);
  return join([tensor, ...new Array<Tensor>(tokens - held).fill(tokensOf(tensor, held - 1, 1))]);
}

function join(pieces: readonly Tensor[]): Tensor {
  const first = at(pieces, 0);
  if (pieces.length === 1) return first;
  const tokens = pieces.reduce((total, { shape }) => total + at(shape, 1), 0);
  const data = Buffer.concat(pieces.map((piece) => piece.data));
  return { ...first, shape: first.shape.with(1, tokens), data };
}
