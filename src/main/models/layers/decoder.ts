// Makes an ONNX decoder of a described graph.
import { create } from '@bufbuild/protobuf';
import {
  ModelProtoSchema,
  TensorProtoSchema,
  type ModelProto,
  type TensorProto,
  type ValueInfoProto,
} from 'onnx-buf';
import { longAfter } from '../../../shared/decoder/feeds.ts';
import { encodedOf, isKv, isStatic } from '../../../shared/decoder/state.ts';
import { externalFields } from '../../../shared/onnx/walk.ts';
import { byteCount, DTYPES } from '../../../shared/tensor.ts';
import { readRange, type Blobs } from '../blobs.ts';
import type { BlobRef } from '../manifest.ts';
import { inlineTensor, makeNode } from '../nodes.ts';
import { declare } from '../ports.ts';
import type { Weight } from '../weights/convert.ts';
import { FUNCTION_OPSET, functionProtoOf, OPSETS } from './functions.ts';
import type { Graph, Stored, Value } from './graph.ts';

const FLOAT = DTYPES.float32.onnx;
const TOKENS = ['batch', 'tokens'];

export function storedIn(graph: Graph): Stored[] {
  return graph.initializers.filter((one) => 'source' in one);
}

/** The checkpoint's tensors that the graph reads, in the order in which it reads them. */
export function tensorsRead(graph: Graph): Set<string> {
  return new Set(
    storedIn(graph).flatMap(({ source }) => ('piece' in source ? source.tensors : [])),
  );
}

/** `weights` has all the tensors that the graph reads. */
export async function initializersOf(
  { initializers }: Graph,
  weights: ReadonlyMap<string, Weight>,
  blobs: Blobs,
): Promise<TensorProto[]> {
  async function* stacked(parts: readonly BlobRef[]): AsyncGenerator<Uint8Array> {
    for (const { hash, bytes } of parts) yield* readRange(blobs.pathOf(hash), 0, bytes);
  }
  const fileOf = async ({ source, dtype, shape }: Stored): Promise<BlobRef> => {
    if (!('piece' in source)) return blobs.write(source());
    const parts = source.tensors.flatMap((name) => weights.get(name)?.[source.piece] ?? []);
    // A stack is in one file already, unless its tensors came from different files of the checkpoint.
    const whole = parts.find(({ bytes }) => bytes === byteCount(dtype, shape));
    return whole ?? blobs.write(stacked(parts));
  };
  const initializer: TensorProto[] = [];
  for (const one of initializers)
    initializer.push(
      'source' in one ? externalTensor(one, (await fileOf(one)).hash) : inlineTensor(one),
    );
  return initializer;
}

/** Makes the decoder that computes `logits`. */
export async function buildDecoder(
  logits: Value,
  weights: ReadonlyMap<string, Weight>,
  blobs: Blobs,
): Promise<ModelProto> {
  const { blocks, functions, handedOn } = logits.graph;
  const initializer = await initializersOf(logits.graph, weights, blobs);
  const nodes = blocks.flatMap((block) => block.nodes).map((node) => makeNode(...node));
  const rotaryRows = nodes.flatMap(({ input }) => input).filter((name) => longAfter(name) > 0);
  const feeds = Object.entries({
    input_ids: TOKENS,
    attention_mask: ['batch', 'total'],
    position_ids: TOKENS,
    ...Object.fromEntries(rotaryRows.map((name) => [name, TOKENS])),
  }).filter(([name]) => nodes.some(({ input }) => input.includes(name)));
  const statePorts = (side: 'past' | 'present'): ValueInfoProto[] =>
    blocks
      .flatMap(({ state }) => state)
      .map((tensor) => {
        const shape = isKv(tensor) ? [tensor.heads, side, tensor.size] : tensor.shape;
        const rows = isStatic(tensor) && side === 'present' ? 'recordings' : 'batch';
        return declare(tensor[side], FLOAT, [rows, ...shape]);
      });
  const encoded = encodedOf(blocks.flatMap(({ state }) => state));
  const portOf = ({ name, width }: Value): ValueInfoProto =>
    declare(name, FLOAT, [...TOKENS, width]);
  return create(ModelProtoSchema, {
    irVersion: 10n,
    producerName: 'stagecoach',
    opsetImport: functions.size > 0 ? [...OPSETS, FUNCTION_OPSET] : OPSETS,
    functions: [...functions.values()].map(functionProtoOf),
    graph: {
      name: 'decoder',
      node: nodes,
      initializer,
      valueInfo: [...blocks.flatMap(({ output }) => output ?? []), ...handedOn].map(portOf),
      input: [
        ...feeds.map(([name, shape]) => declare(name, DTYPES.int64.onnx, shape)),
        ...statePorts('past'),
        ...(encoded
          ? [declare(encoded.name, FLOAT, ['recordings', ...encoded.shape.slice(1)])]
          : []),
      ],
      output: [portOf(logits), ...statePorts('present')],
    },
  });
}

export function externalTensor({ name, dtype, shape }: Stored, hash: string): TensorProto {
  const fields = { name, dataType: DTYPES[dtype].onnx, dims: shape.map(BigInt) };
  return create(TensorProtoSchema, {
    ...fields,
    ...externalFields(hash, 0, byteCount(dtype, shape)),
  });
}
