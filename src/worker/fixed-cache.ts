import { makeFixedFeed, type Chunk } from '../shared/decoder/fixed-feeds.ts';
import type { DecoderLayout, FixedLayout } from '../shared/decoder/layout.ts';
import { HIDDEN_STATE } from '../shared/decoder/step.ts';
import { StagecoachError } from '../shared/errors.ts';
import { at } from '../shared/lists.ts';
import { describeTensor, findTensor, tokensOf, type Tensor } from '../shared/tensor.ts';
import { GraphWrites, WorkerWrites, type CacheWriter } from './cache-writers.ts';
import { invalidStep } from './decoder.ts';
import type { Session } from './runtime/session.ts';
import type { Cache, Row } from './state/state.ts';

/** Runs a step of any length through graphs that each take a fixed number of tokens. */
export class FixedCache implements Cache {
  private readonly writer: CacheWriter;

  constructor(
    private readonly layout: DecoderLayout,
    private readonly fixed: FixedLayout,
    private readonly sessions: readonly Session[],
  ) {
    if (sessions.length !== fixed.chunks.length) {
      const message = `The layout has ${fixed.chunks.length} chunks for ${sessions.length} graphs.`;
      throw new StagecoachError('invalid_request', message, 'See docs/protocol.md.');
    }
    const Writer = fixed.cache_writer === 'graph' ? GraphWrites : WorkerWrites;
    this.writer = new Writer(layout, at(sessions, 0));
  }

  async run(
    rows: readonly Row[],
    inputs: readonly Tensor[],
    signal?: AbortSignal,
  ): Promise<Tensor[]> {
    const { slot, position, length } = at(rows, 0);
    const { context, caches, outputs, logits } = this.layout;
    const { chunks, feeds, cache_writer: writer } = this.fixed;
    const odd = inputs.find(({ shape }) => shape[0] !== 1 || shape[1] !== length);
    if (odd) {
      throw invalidStep(`"${odd.name}" is ${describeTensor(odd)} in a step of ${length} tokens.`);
    }
    const results: Tensor[][] = [];
    let ofHead: Tensor[] = [];
    // A head alone has no use for any token but the last.
    let done = caches.length === 0 && outputs.length === 0 ? length - 1 : 0;
    while (done < length) {
      signal?.throwIfAborted();
      const tokens = Math.min(
        Math.max(...chunks),
        ...chunks.filter((size) => size >= length - done),
      );
      const real = Math.min(tokens, length - done);
      const chunk: Chunk = { tokens, context, writer, position: position + done, length: real };
      const tensors = [
        ...inputs.map((input) => padded(tokensOf(input, done, real), tokens)),
        ...feeds.map((feed) => makeFixedFeed(feed, chunk)),
      ];
      const session = at(this.sessions, chunks.indexOf(tokens));
      const produced = await this.writer.run(session, slot, chunk, tensors, signal);
      const unpadded = (name: string): Tensor => tokensOf(findTensor(produced, name), 0, real);
      results.push(outputs.map(unpadded));
      if (logits)
        ofHead = [
          logits,
          ...produced.map(({ name }) => name).filter((name) => name === HIDDEN_STATE),
        ].map(unpadded);
      done += real;
    }
    const joined = outputs.map((_, index) => join(results.map((result) => at(result, index))));
    return [...joined, ...ofHead];
  }

  forget(): void {
    // The slot's next sequence starts at position 0, which discards all that it holds.
  }

  release(): void {
    this.writer.release();
  }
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
