// Reads the calls of layers/tiled.ts for our kernels. A peer may have written them, so a call counts
// only if its tiles have exactly the size that its attributes say.
import type { NodeProto, TensorProto } from 'onnx-buf';
import { DTYPES, elementCount } from '../../../shared/tensor.ts';
import { calledOperator } from '../layers/functions.ts';
import { TILED_LOOKUP, TILED_PRODUCT } from '../layers/tiled.ts';
import { integerAttribute } from '../nodes.ts';
import { SOURCE_TYPES } from '../weights/source-tensor.ts';
import { tiledShape, tiledTypeOf } from '../weights/tiles.ts';
import type { Edit } from './edit.ts';
import { addKernel, FLOAT, hasOnly, holds, MOST } from './kernel-edit.ts';

/** The attributes of a call, and of the operator that takes its place. */
export type TiledFormat = Readonly<Record<'K' | 'N' | 'format', number>>;

/** Whether `tiles` holds `count` matrices of a format. */
export function holdsTiles(
  tiles: TensorProto | undefined,
  { K, N, format }: TiledFormat,
  count = 1,
): boolean {
  const type = tiledTypeOf(format);
  return (
    type !== undefined &&
    [K, N].every((size) => size > 0 && size <= MOST.size) &&
    K % SOURCE_TYPES[type].weights === 0 &&
    holds(tiles, DTYPES.uint8.onnx, count * elementCount(tiledShape(type, N, K)))
  );
}

function formatOfCall(
  node: NodeProto,
  operator: string,
  tiles: TensorProto | undefined,
): TiledFormat | undefined {
  const { input, output } = node;
  const isCall = calledOperator(node) === operator && hasOnly(node, ['K', 'N', 'format']);
  if (!isCall || input.length !== 2 || input.includes('') || output.length !== 1) return undefined;
  const size = (name: string): number => integerAttribute(node, name);
  const format = { K: size('K'), N: size('N'), format: size('format') };
  return holdsTiles(tiles, format) ? format : undefined;
}

/** Undefined unless the node is a sound product, whose second input is then its tiles. */
export function formatOfProduct(
  node: NodeProto,
  constants: ReadonlyMap<string, TensorProto>,
): TiledFormat | undefined {
  return formatOfCall(node, TILED_PRODUCT, constants.get(node.input[1] ?? ''));
}

/** Undefined unless the node is a sound lookup, whose first input is then its tiles. */
export function formatOfLookup(
  node: NodeProto,
  constants: ReadonlyMap<string, TensorProto>,
): TiledFormat | undefined {
  return formatOfCall(node, TILED_LOOKUP, constants.get(node.input[0] ?? ''));
}

/** Adds our `Lookup` in a node's place, if the node is a sound one. */
export function addLookup(
  edit: Edit,
  node: NodeProto,
  constants: ReadonlyMap<string, TensorProto>,
): boolean {
  const [tiles = '', ids = ''] = node.input;
  const found = formatOfLookup(node, constants);
  if (!found) return false;
  const attributes = { K: BigInt(found.K), N: BigInt(found.N), format: BigInt(found.format) };
  addKernel(edit, 'Lookup', [ids, tiles], [node.output[0] ?? '', FLOAT], attributes);
  return true;
}
