// What importing a model would make, as far as sizes go. An outline can be planned, but has no files.
import { create } from '@bufbuild/protobuf';
import { ModelProtoSchema } from 'onnx-buf';
import { sum } from '../../shared/lists.ts';
import { byteCount, elementCount } from '../../shared/tensor.ts';
import { LOGITS_FROM } from './cut/last-logits.ts';
import { sharedCachesOf } from './cut/shared-caches.ts';
import { architectureOf, type Architecture } from './families/architecture.ts';
import { externalTensor, storedIn } from './layers/decoder.ts';
import type { Found, Graph, Stored, Value } from './layers/graph.ts';
import {
  MANIFEST_VERSION,
  type ActivationsInfo,
  type Block,
  type LanguageManifest,
} from './manifest.ts';
import { makeNode } from './nodes.ts';
import { footprintOf, readSizesOf } from './sources/footprint.ts';
import { keptTypeOf } from './weights/kept.ts';
import { rowBytesOf } from './weights/source-tensor.ts';

export interface Outline {
  readonly parameters: number;
  readonly manifest: LanguageManifest;
}

/** A GGUF file, as a repository lists it. */
export interface PublishedFile {
  readonly quant: string;
  readonly bytes: number;
}

/** The outline of a checkpoint with the quantisation that it would get, or else of a GGUF file. */
export function outlineOf(config: unknown, file?: PublishedFile): Outline {
  const architecture = architectureOf(config);
  const logits = file
    ? architecture.describe('none', typesIn(file, architecture))
    : architecture.describe(architecture.defaultQuantization);
  const parameters = sum([...architecture.shapes.values()].map(elementCount));
  return { parameters, manifest: manifestOf(architecture, logits) };
}

/**
 * Types that add up to a file's size. Its name tells only its narrowest type, and each publisher gives
 * other tensors more bits. Those that every token reads get them first here, so speeds err on the slow side.
 */
function typesIn({ quant, bytes }: PublishedFile, architecture: Architecture): Map<string, Found> {
  // Q4_0 takes as many bits as Q4_K, and suits rows of any width.
  const narrow = quant === 'MXFP4' ? quant : 'Q4_0';
  const specs = architecture.describe('none').graph.tensors;
  const turnOf = (name: string, shape: readonly number[]): number =>
    shape.length > 2 ? 2 : specs.get(name)?.precision === 'table' ? 1 : 0;
  const tensors = [...architecture.shapes]
    .map(([name, shape]) => {
      const type = keptTypeOf(specs.get(name) ?? { shape }, narrow);
      return { name, shape, type, count: elementCount(shape), turn: turnOf(name, shape) };
    })
    .sort((a, b) => a.turn - b.turn);
  let spareBytes = bytes - sum(tensors.map(({ type, count }) => rowBytesOf(type ?? 'F32', count)));
  return new Map(
    tensors.map(({ name, shape, type, count }): [string, Found] => {
      const moreBytes = type ? rowBytesOf('Q8_0', count) - rowBytesOf(type, count) : 0;
      const isWide = type !== undefined && moreBytes / 2 < spareBytes;
      if (isWide) spareBytes -= moreBytes;
      return [name, { shape, type: isWide ? 'Q8_0' : type }];
    }),
  );
}

function manifestOf(architecture: Architecture, logits: Value): LanguageManifest {
  const nothing = { hash: '', bytes: 0 };
  return {
    kind: 'language',
    version: MANIFEST_VERSION,
    blocks: outlineBlocks(logits.graph),
    notes: [],
    token_input: { name: '', dtype: 'int64' },
    feeds: [LOGITS_FROM],
    logits: '',
    in_place: true,
    batches: true,
    takes_one_token: false,
    context_limit: architecture.contextLimit,
    hidden_size: architecture.hiddenSize,
    vocabulary_size: logits.width,
    tokenizer: nothing,
    tokenizer_config: nothing,
    end_tokens: [],
    sampling: {},
  };
}

/** Stands in for the hash of a file. A tied embedding and head get the same one. */
const nameOfFile = ({ name, source }: Stored): string =>
  'piece' in source ? [...source.tensors, source.piece].join() : name;

const portsOf = (...values: (Value | undefined)[]): ActivationsInfo[] =>
  values.flatMap((value) =>
    value ? [{ name: value.name, dtype: 'float32' as const, shape: [value.width] }] : [],
  );

/** The blocks that import would cut this graph into. */
export function outlineBlocks(graph: Graph): Block[] {
  const byName = new Map(storedIn(graph).map((stored) => [stored.name, stored]));
  // Layers of the same sizes are measured once, since that takes most of the time.
  const measured = new Map<string, Pick<Block, 'read_bytes' | 'experts' | 'footprint'>>();
  const attentions = graph.blocks
    .flatMap(({ nodes }) => nodes)
    .filter(([operator]) => operator.endsWith(':GroupQueryAttention'));
  const withSharing = sharedCachesOf(attentions.map((one) => makeNode(...one)));
  return graph.blocks.map(({ nodes, state, output }, index) => {
    const read = new Set(nodes.flatMap(([, inputs]) => inputs));
    const stored = [...read].flatMap((name) => byName.get(name) ?? []);
    const weights = stored.map((one) => ({
      hash: nameOfFile(one),
      bytes: byteCount(one.dtype, one.shape),
    }));
    const sizes = weights.map(({ bytes }) => bytes).join();
    let costs = measured.get(sizes);
    if (!costs) {
      const node = nodes.map((one) => makeNode(...one));
      const initializer = stored.map((one) => externalTensor(one, nameOfFile(one)));
      const model = create(ModelProtoSchema, { graph: { node, initializer } });
      costs = { ...readSizesOf(model, weights), footprint: footprintOf(model, weights) };
      measured.set(sizes, costs);
    }
    const made = new Set(nodes.flatMap(([, , outputs]) => outputs));
    const taken = [...graph.handedOn].filter(({ name }) => read.has(name) && !made.has(name));
    const activations = portsOf(
      output,
      ...[...graph.handedOn].filter(({ name }) => made.has(name)),
    );
    return {
      graph: { hash: '', bytes: 0 },
      weights,
      inputs: portsOf(graph.blocks[index - 1]?.output, ...taken),
      outputs: activations,
      layers: index > 0 && output ? 1 : 0,
      state: state.map(withSharing),
      activations,
      ...costs,
    };
  });
}
