// Turns the calls of layers/experts.ts into the runtime's `MoE` and `QMoE`, which choose each token's
// experts on the GPU. The function's own body would loop over them on the CPU.
import { create } from '@bufbuild/protobuf';
import { TensorProtoSchema, type ModelProto, type NodeProto, type TensorProto } from 'onnx-buf';
import { StagecoachError } from '../../../shared/errors.ts';
import { at } from '../../../shared/lists.ts';
import { externalDataOf, externalFields } from '../../../shared/onnx/walk.ts';
import { byteCount, DTYPES, elementCount } from '../../../shared/tensor.ts';
import type { Blobs } from '../blobs.ts';
import { EXPERTS, PROJECTIONS } from '../layers/experts.ts';
import { calledOperator, withCalledFunctions } from '../layers/functions.ts';
import { hashSchema } from '../manifest.ts';
import { attributeNamed, integerAttribute, makeNode, textAttribute } from '../nodes.ts';
import { graphOf } from '../ports.ts';
import { onAllCores } from '../weights/cores.ts';
import { LAYOUTS, tiledShape, tiledTypeOf } from '../weights/tiles.ts';
import {
  copyOf,
  piecesOf,
  SYMMETRIC,
  unpackedFile,
  type Copy,
  type Tiles,
} from '../weights/unpacked.ts';
import { constantsOf, replaceNodes, type Edit } from './edit.ts';
import { isSoundCall } from './kernel-experts.ts';

/**
 * `QMoE` has a program for 8 bits in groups of 32 that reads zeros for every expert but the first. It takes
 * another one, with int8 activations, for rows that are a multiple of this long.
 */
const INT8_COLUMNS = 128;

/** One projection of all experts, in a form that the operators take, or in tiles that become one. */
interface Stack {
  readonly rows: number;
  /** The floats, or the levels and their scales. Or else the tiles, which `tiles` describes. */
  readonly pieces: readonly TensorProto[];
  readonly tiles?: Tiles;
  /** Floats have none. */
  readonly groupSize?: number;
}

export async function withFusedExperts(model: ModelProto, blobs: Blobs): Promise<ModelProto> {
  const calls = callsIn(model);
  if (calls.size === 0) return model;
  const files = new Map(
    await onAllCores(
      tilesOf(calls),
      async (tiles) => [tiles, await unpackedFile(blobs, tiles)] as const,
    ),
  );
  const fused = replaceNodes(model, (node, edit) => {
    const stacks = calls.get(node);
    if (stacks) addFused(edit, node, stacks, files);
    return stacks !== undefined;
  });
  return withCalledFunctions(fused);
}

/** The files that `withFusedExperts` needs on the disk. */
export function copiesForExperts(model: ModelProto): Copy[] {
  return tilesOf(callsIn(model)).map(copyOf);
}

function tilesOf(calls: ReadonlyMap<NodeProto, readonly Stack[]>): Tiles[] {
  return [...new Set([...calls.values()].flat().flatMap(({ tiles }) => tiles ?? []))];
}

function callsIn(model: ModelProto): Map<NodeProto, Stack[]> {
  const constants = constantsOf(graphOf(model));
  const calls = graphOf(model).node.filter((node) => calledOperator(node) === EXPERTS);
  return new Map(
    calls.map((call) => {
      // A peer may have written it.
      if (!isSoundCall(call, constants)) throw declined('their tensors do not fit their sizes');
      const rest = call.input.slice(2);
      const stacks = PROJECTIONS.map((name) => {
        const pieces = rest.splice(0, integerAttribute(call, `${name}_pieces`));
        return stackOf(call, name, pieces, constants);
      });
      if (new Set(stacks.map(({ groupSize }) => groupSize)).size > 1)
        throw declined("an expert's matrices have formats that don't go together");
      return [call, stacks];
    }),
  );
}

function stackOf(
  call: NodeProto,
  name: string,
  names: readonly string[],
  constants: ReadonlyMap<string, TensorProto>,
): Stack {
  const size = (key: string): number => integerAttribute(call, `${name}_${key}`);
  const pieces = names.flatMap((piece) => constants.get(piece) ?? []);
  const [tensor] = pieces;
  const [rows, columns] = [size('N'), size('K')];
  if (rows === 0) return { rows: Number(tensor?.dims[1]), pieces };
  const isInt8 = size('bits') === SYMMETRIC.bits && pieces.length === 2;
  const multiple = isInt8 ? INT8_COLUMNS : SYMMETRIC.groupSize;
  if (columns % multiple !== 0)
    throw declined(`their rows have ${columns} weights, and it needs a multiple of ${multiple}`);
  if (isInt8) return { rows, pieces, groupSize: size('block_size') };
  const type = attributeNamed(call, `${name}_format`) && tiledTypeOf(size('format'));
  const place = tensor && externalDataOf(tensor);
  const all = integerAttribute(call, 'count') * rows;
  const isFile = place?.offset === 0 && hashSchema.safeParse(place.location).success;
  if (!type || !isFile || place.length !== elementCount(tiledShape(type, all, columns)))
    throw declined('it lacks the format of their weights');
  const hasLevels = LAYOUTS[type].levels !== undefined;
  const tiles = { hash: place.location, type, rows: all, columns, isSymmetric: hasLevels };
  return { rows, pieces, tiles, groupSize: hasLevels ? SYMMETRIC.groupSize : undefined };
}

/** The floats `[count, rows, columns]`, or levels of that shape and their scales. */
function matrixOf(
  edit: Edit,
  { rows, pieces, tiles }: Stack,
  count: number,
  files: ReadonlyMap<Tiles, string>,
): string[] {
  const [first, scales] = [at(pieces, 0), pieces[1]];
  if (!tiles) {
    if (!scales) return [first.name];
    // A Reshape would copy the levels of all layers as the graph loads.
    const dims = [count, rows, elementCount(first.dims.slice(2).map(Number))].map(BigInt);
    const name = `${first.name}/rows`;
    edit.constants.set(name, { ...first, name, dims });
    return [name, scales.name];
  }
  let offset = 0;
  const names = piecesOf(tiles).map(({ dtype, shape }, index) => {
    const bytes = byteCount(dtype, shape);
    const dims = [count, rows, elementCount(shape.slice(1))].map(BigInt);
    const fields = { name: `${first.name}/unpacked/${index}`, dataType: DTYPES[dtype].onnx, dims };
    const place = externalFields(files.get(tiles) ?? '', offset, bytes);
    edit.constants.set(fields.name, create(TensorProtoSchema, { ...fields, ...place }));
    offset += bytes;
    return fields.name;
  });
  return names.reverse();
}

function addFused(
  edit: Edit,
  call: NodeProto,
  stacks: readonly Stack[],
  files: ReadonlyMap<Tiles, string>,
): void {
  const size = (name: string): number => integerAttribute(call, name);
  const [gate = [], up = [], stored = []] = stacks.map((stack) =>
    matrixOf(edit, stack, size('count'), files),
  );
  const [x = '', logits = '', ...rest] = call.input;
  const output = at(call.output, 0);
  const factors = size('has_scales') ? rest.pop() : undefined;
  const [gateBias = '', upBias = '', storedBias = ''] = size('has_bias') ? rest.slice(-3) : [];
  // An expert's factor goes into its last matrix, as the graph loads.
  const scaled = (name: string, shape: number[]): string => {
    if (!factors || !name) return name;
    const column = edit.reshape(factors, `${name}/factors`, shape);
    return edit.node('Mul', [name, column], `${name}/scaled`);
  };
  const down = stored.with(-1, scaled(stored.at(-1) ?? '', [-1, 1, 1]));
  const inputs = [
    ...[x, edit.reshape(logits, `${output}/logits`, [-1, size('count')])],
    ...[...gate, gateBias, ...down, scaled(storedBias, [-1, 1]), ...up, upBias],
  ];
  const activation = textAttribute(call, 'activation') ?? '';
  const clamped = {
    activation_type: 'swiglu',
    activation_alpha: attributeNamed(call, 'alpha')?.f ?? 1,
    activation_beta: 1,
    swiglu_limit: attributeNamed(call, 'limit')?.f ?? 0,
  };
  const { groupSize } = at(stacks, 0);
  const fused = makeNode(`com.microsoft:${groupSize ? 'QMoE' : 'MoE'}`, inputs, [output], {
    k: BigInt(size('chosen')),
    normalize_routing_weights: BigInt(size('renormalizes') !== 0),
    ...(activation === 'clamped' ? clamped : { activation_type: activation }),
    ...(groupSize && {
      expert_weight_bits: BigInt(SYMMETRIC.bits),
      block_size: BigInt(groupSize),
    }),
  });
  edit.keep(fused);
}

function declined(reason: string): StagecoachError {
  return new StagecoachError(
    'weight_format_unsupported',
    `WebGPU can't run this model's experts: ${reason}.`,
    'Set the device to "auto" (--device), and unpin the stage.',
  );
}
