import fs from 'node:fs';
import path from 'node:path';
import { buffer } from 'node:stream/consumers';
import { fromBinary } from '@bufbuild/protobuf';
import { TensorProtoSchema } from 'onnx-buf';
import { isSystemError, messageOf, StagecoachError } from '../../shared/errors.ts';
import { JSON_LIMITS } from '../../shared/json-limits.ts';
import { sum } from '../../shared/lists.ts';
import { takeCensus } from '../../shared/onnx/census.ts';
import { MAX_TENSOR_BYTES, swapByteOrder } from '../../shared/protocol/frame.ts';
import { KIB } from '../../shared/sizes.ts';
import { isJsonTensor, parseExactJson, tensorFromJson } from '../../shared/tensor-json.ts';
import { tensorOf } from '../../shared/tensor-values.ts';
import {
  byteCount,
  dtypeOfNumpy,
  dtypeOfOnnx,
  DTYPES,
  elementCount,
  isShape,
  NO_SHAPE,
  type Dtype,
  type Tensor,
} from '../../shared/tensor.ts';
import { readJson } from '../home/text-files.ts';
import { withZip } from './zip.ts';

const NPY_MAGIC = Buffer.from('\x93NUMPY', 'latin1');
const MAX_NPY_HEADER_BYTES = 64 * KIB;
const MAX_TENSORS = 4096;

interface ReadOptions {
  readonly format?: string;
  /** The element type of a tensor in JSON, whose numbers have none. */
  readonly dtypeFor?: (name: string) => Dtype | null | undefined;
}

/** Reads a `.npy`, `.npz`, ONNX `.pb` or `.json` file. A tensor without a name is called ''. */
export async function readTensorFile(
  file: string,
  { format = path.extname(file), dtypeFor }: ReadOptions,
): Promise<Tensor[]> {
  try {
    switch (format.toLowerCase()) {
      case '.npy':
        return [decodeNpy('', await readWhole(file))];
      case '.npz':
        return await readNpz(file);
      case '.pb':
        return [decodeOnnxTensor(await readWhole(file))];
      case '.json': {
        const json = readJson(file, { limits: JSON_LIMITS.tensors, parse: parseExactJson });
        const values = isJsonTensor(json) ? [['', json] as const] : Object.entries(json as object);
        checkCount(values.length);
        return values.map(([name, value]) =>
          tensorFromJson(name, value, dtypeFor?.(name) ?? 'float32'),
        );
      }
      default:
        throw new Error('its name ends in none of .npy, .npz, .pb and .json');
    }
  } catch (error) {
    if (error instanceof StagecoachError || isSystemError(error)) throw error;
    const message = `"${file}" can't be read as tensors: ${messageOf(error)}.`;
    throw new StagecoachError(
      'file_damaged',
      message,
      'Save it again, for instance with numpy.save.',
    );
  }
}

async function readWhole(file: string): Promise<Buffer> {
  if ((await fs.promises.stat(file)).size >= MAX_TENSOR_BYTES)
    throw new Error('it has 2 GiB or more');
  return fs.promises.readFile(file);
}

function checkCount(count: number): void {
  if (count > MAX_TENSORS) throw new Error(`it holds ${count}, and the limit is ${MAX_TENSORS}`);
}

function readNpz(file: string): Promise<Tensor[]> {
  return withZip(file, async (entries) => {
    checkCount(entries.length);
    if (sum(entries.map(({ bytes }) => bytes)) > MAX_TENSOR_BYTES)
      throw new Error('it unpacks to over 2 GiB');
    const tensors: Tensor[] = [];
    for (const entry of entries) {
      tensors.push(decodeNpy(entry.name.replace(/\.npy$/, ''), await buffer(entry.read())));
    }
    return tensors;
  });
}

type ValueList = `${'float' | 'double' | 'int64' | 'uint64'}Data`;
/** The field in which ONNX lists each type's values. All other types are in `int32Data`. */
const LISTED_IN: Partial<Record<Dtype, ValueList>> = {
  float32: 'floatData',
  float64: 'doubleData',
  int64: 'int64Data',
  uint32: 'uint64Data',
  uint64: 'uint64Data',
};

/** Reads a serialised `TensorProto`. Throws a plain Error with the reason. */
export function decodeOnnxTensor(file: Uint8Array): Tensor {
  takeCensus(TensorProtoSchema, file);
  const proto = fromBinary(TensorProtoSchema, file, { readUnknownFields: false });
  const dtype = dtypeOfOnnx(proto.dataType);
  if (!dtype)
    throw new Error(`its ONNX element type is ${proto.dataType}, not a plain number or boolean`);
  const shape = proto.dims.map(Number);
  if (!isShape(shape)) throw new Error(`it has ${NO_SHAPE}`);
  // Listed float16 values are their bit patterns.
  const listedAs = dtype === 'float16' ? 'uint16' : dtype;
  const data =
    proto.rawData.length > 0
      ? proto.rawData
      : tensorOf('', listedAs, shape, proto[LISTED_IN[dtype] ?? 'int32Data']).data;
  if (data.length !== byteCount(dtype, shape)) {
    throw new Error(`its shape needs ${byteCount(dtype, shape)} bytes, and it has ${data.length}`);
  }
  return { name: proto.name, dtype, shape, data };
}

/** Reads NumPy's format. Throws a plain Error with the reason. */
export function decodeNpy(name: string, file: Buffer): Tensor {
  if (file.length < 12 || !file.subarray(0, NPY_MAGIC.length).equals(NPY_MAGIC)) {
    throw new Error('it does not start as a NumPy array does');
  }
  const headerStart = file[6] === 1 ? 10 : 12;
  const dataStart = headerStart + (file[6] === 1 ? file.readUInt16LE(8) : file.readUInt32LE(8));
  if (dataStart - headerStart > MAX_NPY_HEADER_BYTES) throw new Error('its header has over 64 KiB');
  const header = file.toString('latin1', headerStart, dataStart).replaceAll('"', "'");
  const descriptor = /'descr':\s*'([^']*)'/.exec(header)?.[1] ?? 'a record';
  const type = dtypeOfNumpy(descriptor);
  if (!type) throw new Error(`its dtype is ${descriptor}, not a plain number or boolean`);
  const sizes = /'shape':\s*\(([\d\s,L]*)\)/.exec(header)?.[1];
  const shape = sizes?.match(/\d+/g)?.map(Number) ?? [];
  if (sizes === undefined || !isShape(shape)) throw new Error(`its header has ${NO_SHAPE}`);
  const bytes = byteCount(type.dtype, shape);
  const data = file.subarray(dataStart, dataStart + bytes);
  if (file.length - dataStart < bytes)
    throw new Error(`it is truncated: its shape needs ${bytes} bytes, and it has ${data.length}`);
  const tensor = { name, dtype: type.dtype, shape, data };
  if (type.bigEndian) swapByteOrder(tensor);
  return /'fortran_order':\s*True/.test(header) ? toRowMajor(tensor) : tensor;
}

function toRowMajor(tensor: Tensor): Tensor {
  const { shape } = tensor;
  const { bytes } = DTYPES[tensor.dtype];
  const strides = shape.map((_, axis) => elementCount(shape.slice(axis + 1)));
  const data = new Uint8Array(tensor.data.length);
  for (let source = 0; source < data.length / bytes; source++) {
    let rest = source;
    let target = 0;
    shape.forEach((size, axis) => {
      target += (rest % size) * (strides[axis] ?? 0);
      rest = Math.floor(rest / size);
    });
    data.set(tensor.data.subarray(source * bytes, (source + 1) * bytes), target * bytes);
  }
  return { ...tensor, data };
}
