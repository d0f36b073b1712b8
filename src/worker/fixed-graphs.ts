// A decoder of fixed shapes is a chain of segments, each with a few layers. A segment has a graph for
// each number of tokens and each length of the cache, and all of those read one copy of its weights.
import { makeFeed, positionFor } from '../shared/decoder/feeds.ts';
import { makeFixedFeed } from '../shared/decoder/fixed-feeds.ts';
import type { DecoderLayout, FixedLayout, Segment } from '../shared/decoder/layout.ts';
import { isRecurrent } from '../shared/decoder/state.ts';
import { HIDDEN_STATE, invalidStep } from '../shared/decoder/step.ts';
import { at, least } from '../shared/lists.ts';
import { describeTensor, findTensor, tokensOf, type Tensor } from '../shared/tensor.ts';
import type { Held, Session } from './runtime/session.ts';
import type { DeviceKv } from './state/device-kv.ts';
import { runWithState, type Row, type RunRows, type State } from './state/state.ts';

/** A loaded graph, with the weights that it takes as inputs. */
export interface BoundGraph {
  readonly session: Session;
  readonly weights: readonly Held[];
}

export interface LoadedSegment {
  readonly layout: Segment;
  /** In the order of the layout's. */
  readonly graphs: readonly BoundGraph[];
  /** All of its state, and among that its keys and values. */
  readonly states: readonly State[];
  readonly kv: DeviceKv | undefined;
}

/** Runs a step of any length through graphs that each take a fixed number of tokens. */
export function runInFixedChunks(
  { context, state, outputs, logits }: DecoderLayout,
  { cache_writer: writer }: FixedLayout,
  segments: readonly LoadedSegment[],
): RunRows {
  // A head in a segment of its own needs only a step's last token.
  const head = logits && segments.at(-1)?.states.length === 0 ? segments.at(-1) : undefined;
  const body = segments.filter((segment) => segment !== head);
  const chunks = body.flatMap(({ layout }) =>
    layout.on_cpu ? [] : layout.graphs.map(({ tokens }) => tokens),
  );
  // Padding tokens would stay in a recurrent state, so a stage that has one runs only full chunks.
  const mayPad = !state.some(isRecurrent);
  const chunkFor = (left: number): number => {
    if (chunks.length === 0) return left;
    return mayPad
      ? Math.min(Math.max(...chunks), left)
      : Math.max(1, ...chunks.filter((size) => size <= left));
  };

  /** Adds a segment's outputs to the `known` tensors of one chunk. Segments share the `feeds` of that. */
  const runSegment = async (
    { layout, graphs, states, kv }: LoadedSegment,
    row: Row,
    known: Tensor[],
    feeds: Map<string, Tensor>,
    signal?: AbortSignal,
  ): Promise<void> => {
    signal?.throwIfAborted();
    const inputs = layout.inputs.map((name) => findTensor(known, name));
    if (layout.on_cpu) {
      const made = layout.feeds.map((feed) => makeFeed(feed, [positionFor(feed, row)], row.length));
      known.push(...(await at(graphs, 0).session.run([...inputs, ...made], signal)));
      return;
    }
    const held = await kv?.makeRoom(row);
    const length = held === undefined || writer === 'cpu' ? context : held;
    const tokens = least(layout.graphs.map((one) => one.tokens).filter((one) => one >= row.length));
    const index = layout.graphs.findIndex((one) => one.tokens === tokens && one.length === length);
    const graph = graphs[index];
    if (!graph) throw invalidStep(`No graph takes ${row.length} tokens and a cache of ${length}.`);
    const wanted = layout.feeds.filter(({ name }) =>
      graph.session.inputs.some((input) => input.name === name),
    );
    const made = wanted.map((feed) => {
      const key = [feed.name, tokens, length].join();
      const tensor =
        feeds.get(key) ?? makeFixedFeed(feed, { ...row, tokens, context: length, writer });
      feeds.set(key, tensor);
      return tensor;
    });
    const tensors = [...inputs.map((input) => padded(input, tokens)), ...made];
    const { in_place: inPlace } = at(layout.graphs, index);
    const bound = states.map((one) => (inPlace && one === kv ? kv.inPlace : one));
    const produced = await runWithState(bound, [row], tensors, (all, { reads, writes }) =>
      graph.session.run(all, signal, { reads: [...reads, ...graph.weights], writes }),
    );
    const kept = produced.filter(
      ({ name }) => layout.outputs.includes(name) || name === logits || name === HIDDEN_STATE,
    );
    known.push(...kept.map((tensor) => tokensOf(tensor, 0, row.length)));
  };

  return async (rows, inputs, signal) => {
    const { slot, position, length, long, room } = at(rows, 0);
    const odd = inputs.find(({ shape }) => shape[0] !== 1 || shape[1] !== length);
    if (odd) {
      throw invalidStep(`"${odd.name}" is ${describeTensor(odd)} in a step of ${length} tokens.`);
    }
    const results: Tensor[][] = [];
    let known: Tensor[] = [];
    for (let done = 0; done < length;) {
      const row = { slot, long, room, position: position + done, length: chunkFor(length - done) };
      const feeds = new Map<string, Tensor>();
      known = inputs.map((input) => tokensOf(input, done, row.length));
      for (const segment of body) await runSegment(segment, row, known, feeds, signal);
      results.push(outputs.map((name) => findTensor(known, name)));
      done += row.length;
    }
    if (head) {
      known = known.map((tensor) => tokensOf(tensor, at(tensor.shape, 1) - 1, 1));
      const row = { slot, long, position: position + length - 1, length: 1 };
      await runSegment(head, row, known, new Map(), signal);
    }
    const joined = outputs.map((_, index) => join(results.map((result) => at(result, index))));
    return [...joined, ...known.filter(({ name }) => name === logits || name === HIDDEN_STATE)];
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
