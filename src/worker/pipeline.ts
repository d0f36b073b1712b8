// Runs a published pipeline, with the inputs that onnxruntime-genai would give its graphs.
import type { DecoderLayout } from '../shared/decoder/layout.ts';
import { runsOn, type Pipeline, type PipelineFeed } from '../shared/decoder/pipeline.ts';
import { isKv } from '../shared/decoder/state.ts';
import { invalidStep } from '../shared/decoder/step.ts';
import { at } from '../shared/lists.ts';
import { numbersOf, tensorOf } from '../shared/tensor-values.ts';
import { findTensor, tokensOf, type Tensor } from '../shared/tensor.ts';
import type { Held, Session } from './runtime/session.ts';
import { CopiedKv, InPlaceKv } from './state/kv.ts';
import { ProviderKv } from './state/provider-kv.ts';
import { SlidingKv } from './state/sliding-kv.ts';
import type { Binding, Row, RunRows, State } from './state/state.ts';

/** One run of the parts: a row's tokens, from index `first` on, in a frame of `tokens`. */
interface Chunk extends Row {
  readonly tokens: number;
  readonly first: number;
}

/** The tensors that a chunk has so far, by name. */
type Known = Map<string, Tensor>;

export class PipelineRunner {
  readonly state: State;
  /** How many positions the graphs see. */
  private readonly capacity: number;

  /** `sessions` are in the order of the parts. */
  constructor(
    private readonly layout: DecoderLayout,
    private readonly pipeline: Pipeline,
    private readonly sessions: readonly Session[],
  ) {
    const tensors = layout.state.filter(isKv);
    this.capacity = pipeline.length ?? layout.context;
    this.state = {
      in_place: () => new InPlaceKv(tensors, layout.slots, this.capacity),
      copied: () => new CopiedKv(tensors),
      sliding: () => new SlidingKv(tensors, layout.context, this.capacity, pipeline.pad_value),
      provider: () => new ProviderKv(sessions),
    }[pipeline.cache]();
  }

  /** Gives the logits of the row's last token alone. */
  readonly runRows: RunRows = async (rows, inputs, signal) => {
    const { layout, state } = this;
    const given = findTensor(inputs, at(layout.inputs, 0));
    const row = at(rows, 0);
    const ids = numbersOf(given);
    if (ids.length !== row.length)
      throw invalidStep(`"${given.name}" does not have the step's ${row.length} tokens.`);
    const run = (from: Row, tokens: number[]): Promise<Tensor[]> =>
      this.runTokens(from, tensorOf(given.name, given.dtype, [1, tokens.length], tokens), signal);
    return state instanceof ProviderKv ? state.run(row, ids, run) : run(row, ids);
  };

  private async runTokens(row: Row, ids: Tensor, signal?: AbortSignal): Promise<Tensor[]> {
    const { pipeline, state } = this;
    const logits = this.layout.logits ?? '';
    let known: Known = new Map();
    let lastRow = 0;
    for (const chunk of this.chunksOf(row)) {
      const own = numbersOf(tokensOf(ids, chunk.position - row.position, chunk.length));
      const padded = framed(chunk, (token) => at(own, token));
      const binding = state instanceof SlidingKv ? state.bindFrame(chunk) : state.bind([chunk]);
      const fed = [
        tensorOf(ids.name, ids.dtype, [1, chunk.tokens], padded),
        ...pipeline.feeds.map((feed) => this.makeFeed(feed, chunk)),
        ...(binding.feeds ?? []),
      ];
      known = new Map(fed.map((tensor) => [tensor.name, tensor]));
      for (const [index, part] of pipeline.parts.entries()) {
        if (part.runs !== 'head' && runsOn(part, chunk.tokens > 1 ? 'prompt' : 'token'))
          await this.runPart(index, known, binding, signal);
      }
      binding.keep?.([...known.values()]);
      lastRow = chunk.first + chunk.length - 1;
    }
    if (row.needsLogits === false) return [];
    // Some graphs have kept only their last row already.
    const last = (tensor: Tensor): Tensor =>
      tensor.shape.length < 3 || tensor.shape[1] === 1 ? tensor : tokensOf(tensor, lastRow, 1);
    const head = pipeline.parts.findIndex(({ runs }) => runs === 'head');
    if (head >= 0) {
      for (const { name } of at(this.sessions, head).inputs)
        known.set(name, last(findTensor([...known.values()], name)));
      await this.runPart(head, known, {}, signal);
    }
    return [last(findTensor([...known.values()], logits))];
  }

  /** Where a padded chunk would reach past the cache's end, its tokens go one by one. */
  private *chunksOf(row: Row): Generator<Chunk> {
    const { chunk_tokens: frame = row.length, pads_front: padsFront } = this.pipeline;
    const end = row.position + row.length;
    for (let { position } = row; position < end;) {
      const left = end - position;
      const tokens = left > 1 && position + frame <= this.capacity ? frame : 1;
      const length = padsFront ? left % tokens || tokens : Math.min(left, tokens);
      yield { ...row, position, length, tokens, first: padsFront ? tokens - length : 0 };
      position += length;
    }
  }

  private async runPart(
    index: number,
    known: Known,
    { reads = [], writes = [] }: Binding,
    signal?: AbortSignal,
  ): Promise<void> {
    signal?.throwIfAborted();
    const session = at(this.sessions, index);
    const among = (ports: Session['inputs'], held: readonly Held[]): Held[] =>
      held.filter(({ name }) => ports.some((port) => port.name === name));
    const inputs = session.inputs.flatMap(({ name }) => known.get(name) ?? []);
    const bound = { reads: among(session.inputs, reads), writes: among(session.outputs, writes) };
    const renames = new Map(at(this.pipeline.parts, index).renames);
    for (const output of await session.run(inputs, signal, bound)) {
      const name = renames.get(output.name) ?? output.name;
      known.set(name, { ...output, name });
    }
  }

  private makeFeed({ name, role, dtype, rank }: PipelineFeed, chunk: Chunk): Tensor {
    const { capacity, pipeline } = this;
    const { position, length, tokens, first } = chunk;
    // Padding after the tokens counts as text. No token sees it, and the next step writes over it.
    const end = position + tokens;
    const total = pipeline.cache === 'in_place' && pipeline.chunk_tokens ? capacity : end;
    const single = (value: number): Tensor =>
      tensorOf(name, dtype, new Array<number>(rank).fill(1), [value]);
    const listing = (values: number[]): Tensor => tensorOf(name, dtype, [1, values.length], values);
    switch (role) {
      case 'positions':
        return listing(framed(chunk, (token) => position + token));
      case 'mask': {
        if (pipeline.cache !== 'sliding')
          return listing(new Array<number>(total).fill(0).fill(1, 0, end));
        const own = capacity - tokens;
        const mask = new Array<number>(capacity).fill(0).fill(1, own - position, own);
        return listing(mask.fill(1, own + first, own + first + length));
      }
      case 'last_position':
        return single(end - 1);
      case 'end':
        return single(end);
      case 'total':
        return single(total);
      case 'beam':
        return single(0);
    }
  }
}

/** A value for each row of a chunk's frame. Padding repeats the nearest token's, so its results stay in range. */
function framed({ tokens, first, length }: Chunk, valueOf: (token: number) => number): number[] {
  return Array.from({ length: tokens }, (_, row) =>
    valueOf(Math.min(Math.max(row - first, 0), length - 1)),
  );
}
