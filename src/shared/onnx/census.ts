import { ScalarType, type DescField, type DescMessage } from '@bufbuild/protobuf';
import { BinaryReader, WireType } from '@bufbuild/protobuf/wire';
import { formatSize, GIB } from '../sizes.ts';

/** How deep our protobuf library and the runtime's let messages nest. A subgraph is three levels. */
export const MAX_DEPTH = 100;
const MAX_DECODED_BYTES = GIB;
/** About how many bytes each kind of value takes once decoded. Encoded, it can be one or two. */
export const COSTS = { message: 256, bytes: 96, string: 32, bigint: 36, number: 12 };
const FIELDS_PER_PAUSE = 20_000;

/** What is left of the memory that decoded messages may take. Several graphs can share one. */
export class Allowance {
  private spentBytes = 0;

  spend(bytes: number): void {
    this.spentBytes += bytes;
    if (this.spentBytes > MAX_DECODED_BYTES) {
      throw new Oversized(
        `its nodes, attributes and listed values would take over ${formatSize(MAX_DECODED_BYTES)} of memory`,
      );
    }
  }
}

/** A message that may be whole, but is past a limit. */
export class Oversized extends Error {}

const SCALARS: Partial<Record<ScalarType, { type: WireType; cost: number }>> = {
  [ScalarType.STRING]: { type: WireType.LengthDelimited, cost: COSTS.string },
  [ScalarType.BYTES]: { type: WireType.LengthDelimited, cost: COSTS.bytes },
  [ScalarType.FLOAT]: { type: WireType.Bit32, cost: COSTS.number },
  [ScalarType.DOUBLE]: { type: WireType.Bit64, cost: COSTS.number },
  [ScalarType.INT64]: { type: WireType.Varint, cost: COSTS.bigint },
  [ScalarType.UINT64]: { type: WireType.Varint, cost: COSTS.bigint },
};
const MESSAGE = { type: WireType.LengthDelimited, cost: COSTS.message };
/** ONNX has no further kinds but int32 and enums. */
const SMALL_INTEGER = { type: WireType.Varint, cost: COSTS.number };

const fieldTables = new Map<DescMessage, Map<number, DescField>>();

function fieldsOf(schema: DescMessage): Map<number, DescField> {
  const table = fieldTables.get(schema) ?? new Map(schema.fields.map((one) => [one.number, one]));
  fieldTables.set(schema, table);
  return table;
}

/**
 * Walks an ONNX message before it is decoded, and throws a plain Error unless it is well formed and
 * within the limits. It yields now and then, so that a caller can let the event loop turn.
 *
 * The decoder reads a field by its number alone, whatever its wire type says, and lets it run past
 * its parent's end. The runtime does neither, so it could find nodes that our checks never saw.
 */
export function* census(
  schema: DescMessage,
  bytes: Uint8Array,
  allowance = new Allowance(),
): Generator<void> {
  const reader = new BinaryReader(bytes);
  const open = [{ fields: fieldsOf(schema), end: bytes.length }];
  for (let count = 1, inner = open.at(-1); inner; count++, inner = open.at(-1)) {
    if (count % FIELDS_PER_PAUSE === 0) yield;
    if (reader.pos === inner.end) {
      open.pop();
      continue;
    }
    const [number, type] = reader.tag();
    const field = inner.fields.get(number);
    const end = endOfValue(reader, type);
    if (end > inner.end) throw new Error('it is truncated: a part runs past the one that holds it');
    allowance.spend(field ? costOf(field, type, bytes, reader.pos, end) : COSTS.number);
    if (!field?.message) reader.pos = end;
    else if (open.push({ fields: fieldsOf(field.message), end }) > MAX_DEPTH)
      throw new Oversized(`it nests more than ${MAX_DEPTH} messages`);
  }
}

/** The whole census at once. */
export function takeCensus(schema: DescMessage, bytes: Uint8Array): void {
  Array.from(census(schema, bytes));
}

/** Moves to the bytes of a field's value, past a varint, and says where they end. */
function endOfValue(reader: BinaryReader, type: WireType): number {
  switch (type) {
    case WireType.LengthDelimited: {
      const length = reader.uint32();
      return reader.pos + length;
    }
    case WireType.Bit64:
      return reader.pos + 8;
    case WireType.Bit32:
      return reader.pos + 4;
    case WireType.Varint:
      reader.uint32();
      return reader.pos;
    case WireType.StartGroup:
    case WireType.EndGroup:
      throw new Error('it holds a protobuf group, which ONNX does not use');
  }
}

function costOf(
  field: DescField,
  type: WireType,
  bytes: Uint8Array,
  start: number,
  end: number,
): number {
  const scalar = field.scalar && SCALARS[field.scalar];
  const { type: expected, cost } = field.message ? MESSAGE : (scalar ?? SMALL_INTEGER);
  if (type === expected) return cost + (field.scalar === ScalarType.STRING ? end - start : 0);
  const isPacked = field.fieldKind === 'list' && type === WireType.LengthDelimited;
  const count = isPacked ? packedCount(expected, bytes.subarray(start, end)) : NaN;
  if (Number.isInteger(count)) return cost * Math.max(count, 1);
  throw new Error(`the ${field.name} of a ${field.parent.name} is not encoded as ONNX encodes it`);
}

/** Not a whole number if the last value is cut short. */
function packedCount(type: WireType, bytes: Uint8Array): number {
  if (type !== WireType.Varint) return bytes.length / (type === WireType.Bit64 ? 8 : 4);
  // Each value has a byte of its own and seldom more than three, so a long list needs no count.
  if (bytes.length > MAX_DECODED_BYTES / 4) return bytes.length;
  let count = 0;
  for (let index = 0; index < bytes.length; index++) if ((bytes[index] ?? 0) < 0x80) count++;
  return (bytes.at(-1) ?? 0) < 0x80 ? count : NaN;
}
