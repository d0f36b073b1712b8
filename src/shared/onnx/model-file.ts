import fs from 'node:fs';
import path from 'node:path';
import { create, fromBinary, toBinary } from '@bufbuild/protobuf';
import { BinaryWriter, WireType } from '@bufbuild/protobuf/wire';
import { ModelProtoSchema, TensorProtoSchema, type ModelProto } from 'onnx-buf';
import { isSystemError, messageOf, StagecoachError } from '../errors.ts';
import { GIB, KIB } from '../sizes.ts';
import { Allowance, COSTS, MAX_DEPTH, Oversized, takeCensus } from './census.ts';
import { externalFields } from './walk.ts';

/** Smaller tensors stay inside the graph: shape inference must be able to read shapes and axes. */
export const INLINE_LIMIT_BYTES = 4 * KIB;
/** Protobuf's own limit. Code that a vendor has compiled into a graph can come near it. */
const MAX_OUTLINE_BYTES = 2 * GIB - 1;
const WINDOW_BYTES = 64 * KIB;

type Message = 'model' | 'graph' | 'node' | 'attribute' | 'function' | 'tensor';

/** By field number, the messages through which a model leads to its tensors. */
const NESTED: Record<Message, Partial<Record<number, Message>>> = {
  model: { 7: 'graph', 25: 'function' },
  graph: { 1: 'node', 5: 'tensor' },
  node: { 5: 'attribute' },
  attribute: { 5: 'tensor', 6: 'graph', 10: 'tensor', 11: 'graph' },
  function: { 7: 'node' },
  tensor: {},
};

/** `raw_data`, and the packed `float_data` and `double_data`, whose bytes are the same. */
const DATA_FIELDS = [9, 4, 10];

/**
 * Reads an ONNX file without its weights, so that memory does not grow with the model. Each large
 * inline tensor comes back as external data that points into the file itself.
 */
export function readModelFile(file: string, shownName = path.basename(file)): ModelProto {
  const descriptor = fs.openSync(file, 'r');
  try {
    const reader = new OutlineReader(descriptor, path.basename(shownName));
    const outline = reader.outline('model', 0, fs.fstatSync(descriptor).size, 0);
    takeCensus(ModelProtoSchema, outline);
    const model = fromBinary(ModelProtoSchema, outline, { readUnknownFields: false });
    if (!model.graph) throw new Error('it holds no graph');
    if (model.opsetImport.length === 0) throw new Error('it is truncated before its operator sets');
    return model;
  } catch (error) {
    throw isSystemError(error) ? error : unreadableModel(`"${shownName}"`, error);
  } finally {
    fs.closeSync(descriptor);
  }
}

/** Turns what a reader of ONNX has thrown into an error for the owner. */
export function unreadableModel(subject: string, error: unknown): StagecoachError {
  return error instanceof Oversized
    ? new StagecoachError(
        'file_unreadable',
        `${subject} is too large to read: ${error.message}.`,
        'Export it in smaller graphs, or with its weights as external data.',
      )
    : new StagecoachError(
        'file_damaged',
        `${subject} is not a whole ONNX model: ${messageOf(error)}.`,
        'Download or export it again.',
      );
}

class OutlineReader {
  /** Ends the walk of a huge file early. The census that follows is stricter. */
  private readonly allowance = new Allowance();
  private keptBytes = 0;
  private window: Uint8Array = new Uint8Array();
  private windowStart = 0;
  private position = 0;

  constructor(
    private readonly descriptor: number,
    private readonly location: string,
  ) {}

  /** The bytes of the message between two offsets, with its large tensors' data left out. */
  outline(message: Message, start: number, end: number, depth: number): Uint8Array {
    if (depth > MAX_DEPTH) throw new Oversized(`it nests more than ${MAX_DEPTH} messages`);
    const writer = new BinaryWriter();
    for (let fieldStart = start; fieldStart < end;) {
      this.position = fieldStart;
      const tag = this.varint();
      const field = Math.floor(tag / 8);
      const length = this.valueLength(tag);
      const valueStart = this.position;
      const fieldEnd = valueStart + length;
      if (fieldEnd > end) {
        throw new Error(`it is truncated: a part that needs ${fieldEnd} bytes has only ${end}`);
      }
      const nested = NESTED[message][field];
      this.allowance.spend(nested ? COSTS.message : COSTS.number);
      const isLarge = length > INLINE_LIMIT_BYTES;
      if (isLarge && nested) {
        const inner = this.outline(nested, valueStart, fieldEnd, depth + 1);
        writer.tag(field, WireType.LengthDelimited).bytes(inner);
      } else if (isLarge && message === 'tensor' && DATA_FIELDS.includes(field)) {
        // Appended after the tensor's own fields, so that it overrides a stated data_location.
        const rest = this.outline(message, fieldEnd, end, depth + 1);
        const pointer = externalFields(this.location, valueStart, length);
        const pointerBytes = toBinary(TensorProtoSchema, create(TensorProtoSchema, pointer));
        return writer.raw(rest).raw(pointerBytes).finish();
      } else {
        this.keptBytes += fieldEnd - fieldStart;
        if (this.keptBytes > MAX_OUTLINE_BYTES)
          throw new Oversized('it has 2 GiB or more besides its weights');
        writer.raw(this.read(fieldStart, fieldEnd - fieldStart));
      }
      fieldStart = fieldEnd;
    }
    return writer.finish();
  }

  /** Moves to the bytes of a field's value, past a varint, and says how many there are. */
  private valueLength(tag: number): number {
    const wireType = tag < 8 ? undefined : WireType[tag % 8];
    if (wireType === 'LengthDelimited') return this.varint();
    if (wireType === 'Bit64') return 8;
    if (wireType === 'Bit32') return 4;
    if (wireType !== 'Varint')
      throw new Error(`byte ${this.position - 1} starts no protobuf field`);
    this.varint();
    return 0;
  }

  private varint(): number {
    let value = 0;
    for (let shift = 0; shift < 70; shift += 7) {
      const byte = this.window[this.position - this.windowStart] ?? this.read(this.position, 1)[0];
      this.position++;
      if (byte === undefined) throw new Error('it is truncated inside a number');
      value += (byte & 0x7f) * 2 ** shift;
      if (byte < 0x80) return value;
    }
    throw new Error(`the number before byte ${this.position} never ends`);
  }

  private read(start: number, length: number): Uint8Array {
    if (start < this.windowStart || start + length > this.windowStart + this.window.length) {
      const window = Buffer.allocUnsafe(Math.max(length, WINDOW_BYTES));
      this.window = window.subarray(0, fs.readSync(this.descriptor, window, { position: start }));
      this.windowStart = start;
    }
    return this.window.subarray(start - this.windowStart, start - this.windowStart + length);
  }
}
