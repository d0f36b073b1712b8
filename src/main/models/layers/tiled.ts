// The functions that read a matrix in tiles (native/tiles.h), in standard operators. They say what
// a stored graph means. Where it can, lower/ puts something faster in their place.
import type { NodeProto } from 'onnx-buf';
import { floatFromHalf } from '../../../shared/tensor-values.ts';
import { DTYPES, type Dtype } from '../../../shared/tensor.ts';
import { integerAttribute } from '../nodes.ts';
import { SOURCE_TYPES } from '../weights/source-tensor.ts';
import {
  LAYOUTS,
  partsOf,
  TILE_ROWS,
  tiledTypeOf,
  unpackedBits,
  type Packing,
  type TiledType,
} from '../weights/tiles.ts';
import { calledOperator, type Body, type LocalFunction } from './functions.ts';

export const TILED_PRODUCT = 'MatMulTiles';
export const TILED_LOOKUP = 'GatherTiles';

const range = <Item>(length: number, item: (index: number) => Item): Item[] =>
  Array.from({ length }, (_, index) => item(index));

function signatureOf(
  operator: string,
  type: TiledType,
  N: number,
  K: number,
): Omit<LocalFunction, 'body'> {
  const attributes = { K: BigInt(K), N: BigInt(N), format: BigInt(SOURCE_TYPES[type].code) };
  return { operator, variant: `${type}_${N}x${K}`, inputCount: 2, attributes };
}

/** Takes `x` and the tiles of a matrix, and multiplies `x` by each of the matrix's rows. */
export function tiledProduct(type: TiledType, rows: number, columns: number): LocalFunction {
  return {
    ...signatureOf(TILED_PRODUCT, type, rows, columns),
    body(body, [x = '', tiles = '']) {
      const pieces = new Reader(body, tiles, type, columns).unpacked();
      return timesUnpacked(body, x, pieces, type, rows, columns);
    },
  };
}

/** Undefined for a node that doesn't call such a product. */
export function tiledTypeOfProduct(node: NodeProto): TiledType | undefined {
  if (calledOperator(node) !== TILED_PRODUCT) return undefined;
  return tiledTypeOf(integerAttribute(node, 'format'));
}

/** That product, given the matrix's `unpackedPieces`. */
export function timesUnpacked(
  body: Body,
  x: string,
  [scales = '', levels, others]: readonly string[],
  type: TiledType,
  rows: number,
  columns: number,
): string {
  const N = Math.ceil(rows / TILE_ROWS) * TILE_ROWS;
  const trimmed = (all: string): string => (N === rows ? all : body.slice(all, -1, 0, rows));
  const times = (input: string, matrix: string): string =>
    body.node('com.microsoft:FusedMatMul', [input, matrix], { transB: 1n });
  if (!levels) return trimmed(times(x, scales));
  const { groupSize, hasOffsets, hasZeroPoints } = LAYOUTS[type];
  const [bits, groups] = [unpackedBits(type), columns / groupSize];
  const inputs = [x, levels, scales];
  if (others && hasZeroPoints) inputs.push(others);
  if (hasOffsets && bits === 4) {
    // These levels count from 0, and MatMulNBits would count them from their middle.
    const shape = body.constant('int64', [N, Math.ceil(groups / 2)]);
    inputs.push(body.node('Expand', [body.constant('uint8', 0), shape]));
  }
  const product = body.node('com.microsoft:MatMulNBits', inputs, {
    K: BigInt(columns),
    N: BigInt(N),
    bits: BigInt(bits),
    block_size: BigInt(groupSize),
    accuracy_level: 4n,
  });
  if (!others || !hasOffsets) return trimmed(product);
  // No zero point can stand for the offset of a group whose scale is 0.
  const grouped = body.reshape(x, [-1, groups, groupSize]);
  const sums = body.node('ReduceSum', [grouped, body.constant('int64', [2])], { keepdims: 0n });
  const added = body.node('Reshape', [times(sums, others), body.node('Shape', [product])]);
  return trimmed(body.node('Add', [product, added]));
}

/** Takes the tiles of a table and some ids, and returns those rows. */
export function tiledLookup(type: TiledType, rows: number, columns: number): LocalFunction {
  return {
    ...signatureOf(TILED_LOOKUP, type, rows, columns),
    body(body, [tiles = '', ids = '']) {
      const [all, size] = [body.reshape(ids, [-1]), body.constant('int64', TILE_ROWS)];
      const chosen = body.node('Gather', [tiles, body.node('Div', [all, size])]);
      const places = body.reshape(body.node('Mod', [all, size]), [-1, 1]);
      const found = new Reader(body, chosen, type, columns, places).weights();
      const sizes = [body.node('Shape', [ids]), body.constant('int64', [columns])];
      return body.node('Reshape', [found, body.node('Concat', sizes, { axis: 0n })]);
    },
  };
}

/** That lookup, given the table's `unpackedPieces`, each with two axes. */
export function lookUpUnpacked(
  body: Body,
  ids: string,
  [scales = '', levels, others]: readonly string[],
  type: TiledType,
  columns: number,
): string {
  if (!levels) return body.node('Gather', [scales, ids]);
  const { groupSize, hasOffsets, hasZeroPoints } = LAYOUTS[type];
  const bits = unpackedBits(type);
  const inputs = [levels, ids, scales, ...(others && hasZeroPoints ? [others] : [])];
  const found = body.node('com.microsoft:GatherBlockQuantized', inputs, {
    bits: BigInt(bits),
    block_size: BigInt(groupSize),
    gather_axis: 0n,
    quantize_axis: 1n,
  });
  if (!others || !hasOffsets) return found;
  let offsets = body.node('Gather', [others, ids]);
  if (bits === 4) {
    // These levels count from 0, and the operator has counted them from 8.
    const eights = body.node('Mul', [
      body.node('Gather', [scales, ids]),
      body.constant('float32', 8),
    ]);
    offsets = body.node('Add', [offsets, eights]);
  }
  const grouped = body.reshape(found, [0, 0, -1, groupSize]);
  const sums = body.node('Add', [grouped, body.reshape(offsets, [0, 0, -1, 1])]);
  return body.reshape(sums, [0, 0, columns]);
}

type Part = keyof ReturnType<typeof partsOf>;

/** Unpacks tiles into tensors whose first axis is the rows, those that fill up the last tile included. */
class Reader {
  private readonly blocks: number;
  private readonly groups: number;

  constructor(
    private readonly body: Body,
    private readonly tiles: string,
    private readonly type: TiledType,
    private readonly columns: number,
    /** `[tiles, 1]`. With this, only one row of each tile is read. */
    private readonly places?: string,
  ) {
    this.blocks = columns / SOURCE_TYPES[type].weights;
    this.groups = columns / LAYOUTS[type].groupSize;
  }

  /** `[rows, columns]`, in float32. */
  weights(): string {
    const { body, groups, columns } = this;
    const { levels, hasZeroPoints } = LAYOUTS[this.type];
    const [scales, offsets] = this.scalesAndOffsets();
    if (!levels) return scales;
    const ofGroups = (input: string): string => body.reshape(input, [0, groups, -1]);
    let steps = ofGroups(this.signed(this.levels(), levels));
    if (hasZeroPoints)
      steps = body.node('Sub', [steps, ofGroups(this.cast(this.zeroPoints(), 'float32'))]);
    const scaled = body.node('Mul', [steps, ofGroups(scales)]);
    const weights = offsets ? body.node('Add', [scaled, ofGroups(offsets)]) : scaled;
    return body.reshape(weights, [0, columns]);
  }

  /** The matrix's `unpackedPieces`. */
  unpacked(): string[] {
    const { body, groups, type } = this;
    const [scales, offsets] = this.scalesAndOffsets();
    const { levels: packing, hasZeroPoints } = LAYOUTS[type];
    if (!packing) return [scales];
    const levels =
      unpackedBits(type) === 4
        ? this.part('levels', 4)
        : body.node('Add', [this.levels(), body.constant('uint8', 128 - packing[2])]);
    const others = hasZeroPoints ? this.inPairs(this.zeroPoints()) : offsets;
    return [scales, body.reshape(levels, [0, groups, -1]), ...(others ? [others] : [])];
  }

  /** `[rows, blocks]`, a byte each. */
  private zeroPoints(): string {
    const { body, blocks } = this;
    const pairs = body.reshape(this.bytesOf('zeroPoint'), [0, 0, -1, 1]);
    const all = this.fields(pairs, 4, body.constant('uint8', [0, 4]));
    return body.reshape(this.byRow(all, 1, 1), [0, blocks]);
  }

  /** Packs each row's numbers two to a byte. */
  private inPairs(numbers: string): string {
    const { body, blocks } = this;
    const even = body.node('Pad', [numbers, body.constant('int64', [0, 0, 0, blocks % 2])]);
    const pairs = body.reshape(even, [0, -1, 2]);
    const [low, high] = [body.slice(pairs, 2, 0, 1), body.slice(pairs, 2, 1, 2)];
    const raised = body.node('BitShift', [high, body.constant('uint8', [4])], {
      direction: 'LEFT',
    });
    return body.reshape(body.node('BitwiseOr', [low, raised]), [0, -1]);
  }

  /** Each is `[rows, groups]`. */
  private scalesAndOffsets(): [string, string?] {
    const { body, type, groups, blocks } = this;
    const { factors, hasOffsets } = LAYOUTS[type];
    const count = groups / blocks;
    const all = factors && this.signed(this.numbers('factors', factors), factors);
    const ofGroups = (part: 'scale' | 'offset', start: number): string => {
      const whole = this.floats(part);
      const own = all && body.slice(all, 2, start, start + count);
      return body.reshape(own ? body.node('Mul', [whole, own]) : whole, [0, groups]);
    };
    return [ofGroups('scale', 0), hasOffsets ? ofGroups('offset', count) : undefined];
  }

  /** `[rows, blocks, 1]`. No operator takes bytes as a float, so tables say what the top byte means. */
  private floats(part: 'scale' | 'offset'): string {
    const { body, type } = this;
    const { scale } = LAYOUTS[type];
    const bytes = body.reshape(this.part(part, partsOf(type)[part]), [0, 0, -1]);
    const lookUp = (index: string, value: (byte: number) => number): string =>
      body.node('Gather', [body.constant('float32', range(256, value)), index]);
    if (scale === 'exponent')
      return lookUp(this.cast(bytes, 'int32'), (byte) => (byte === 0 ? 0 : 2 ** (byte - 128)));
    const low = body.slice(bytes, 2, 0, 1);
    const high = this.cast(body.slice(bytes, 2, 1, 2), 'int32');
    if (scale === 'bfloat16') {
      // The low byte has the exponent's last bit, which doubles the value. Subnormal numbers lack the 1.
      const fraction = (byte: number): number => (1 + (byte % 128) / 128) * (byte < 128 ? 1 : 2);
      const power = (byte: number): number => (byte < 128 ? 1 : -1) * 2 ** (2 * (byte % 128) - 127);
      return body.node('Mul', [lookUp(this.cast(low, 'int32'), fraction), lookUp(high, power)]);
    }
    const first = (byte: number): number => floatFromHalf(byte << 8);
    const step = lookUp(high, (byte) => floatFromHalf((byte << 8) + 1) - first(byte));
    const rest = body.node('Mul', [this.cast(low, 'float32'), step]);
    return body.node('Add', [lookUp(high, first), rest]);
  }

  /** A byte for each weight. The first axis is the rows. */
  private levels(): string {
    const { body, type } = this;
    const { levels = [0, 0, 0], table } = LAYOUTS[type];
    if (!table) return this.numbers('levels', levels);
    const pairs = range(256, (byte) => [table[byte % 16] ?? 0, table[byte >> 4] ?? 0]).flat();
    const places = this.cast(this.part('levels', 4), 'int32');
    return body.node('Gather', [body.constant('uint8', pairs, [256, 2]), places]);
  }

  /** `[rows, blocks, numbers]` in float32, counted from their zero. */
  private signed(numbers: string, [, , zero]: Packing): string {
    const { body } = this;
    const floats = this.cast(body.reshape(numbers, [0, this.blocks, -1]), 'float32');
    return zero === 0 ? floats : body.node('Sub', [floats, body.constant('float32', zero)]);
  }

  /** A byte for each packed number. The first two axes are the rows and the blocks. */
  private numbers(part: 'factors' | 'levels', [lowBits, highBits]: Packing): string {
    const { body } = this;
    const words = this.part(part, 4);
    if (lowBits === 8) return words;
    const bytes = (values: number[], shape?: number[]): string =>
      body.constant('uint8', values, shape);
    const parts = 8 / lowBits;
    const lowShifts = bytes(range(parts, (index) => index * lowBits));
    if (highBits === 0) return this.fields(body.reshape(words, [0, 0, -1, 1]), lowBits, lowShifts);
    const all = partsOf(this.type)[part] / 4;
    const lows = (all * lowBits) / (lowBits + highBits);
    // One word of high bits serves this many words of low bits.
    const served = lowBits / highBits;
    const low = body.reshape(body.slice(words, 2, 0, lows), [0, 0, -1, served, 4, 1]);
    const high = body.reshape(body.slice(words, 2, lows, all), [0, 0, -1, 1, 4, 1]);
    const highShifts = range(served * parts, (index) => index * highBits);
    const top = this.fields(high, highBits, bytes(highShifts, [served, 1, parts]));
    const raised = body.node('BitShift', [top, bytes([lowBits])], { direction: 'LEFT' });
    return body.node('BitwiseOr', [this.fields(low, lowBits, lowShifts), raised]);
  }

  private fields(input: string, bits: number, shifts: string): string {
    const shifted = this.body.node('BitShift', [input, shifts], { direction: 'RIGHT' });
    return this.body.node('BitwiseAnd', [shifted, this.body.constant('uint8', [2 ** bits - 1])]);
  }

  /** `[rows, blocks, units, unitBytes]`. */
  private part(name: Part, unitBytes: number): string {
    return this.byRow(this.bytesOf(name), partsOf(this.type)[name] / unitBytes, unitBytes);
  }

  /** `[tiles, blocks, bytes]`. */
  private bytesOf(name: Part): string {
    let start = 0;
    const parts = partsOf(this.type);
    for (const [other, bytes] of Object.entries(parts)) {
      if (other === name) break;
      start += bytes;
    }
    return this.body.slice(this.tiles, 2, TILE_ROWS * start, TILE_ROWS * (start + parts[name]));
  }

  /** In a tile, the rows take turns with a unit each. */
  private byRow(own: string, units: number, unitBytes: number): string {
    const { body, blocks, places } = this;
    const inTurns = body.reshape(own, [0, blocks, units, TILE_ROWS, unitBytes]);
    const byRow = body.node('Transpose', [inTurns], { perm: [0n, 3n, 1n, 2n, 4n] });
    return places
      ? body.node('GatherND', [byRow, places], { batch_dims: 1n })
      : body.reshape(byRow, [-1, blocks, units, unitBytes]);
  }

  private cast(input: string, dtype: Dtype): string {
    return this.body.node('Cast', [input], { to: BigInt(DTYPES[dtype].onnx) });
  }
}
