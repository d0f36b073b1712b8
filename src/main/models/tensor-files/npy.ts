import { swapByteOrder } from '../../../shared/protocol/frame.ts';
import { KIB } from '../../../shared/sizes.ts';
import {
  byteCount,
  DTYPES,
  dtypeOfNumpy,
  elementCount,
  isShape,
  NO_SHAPE,
  type Tensor,
} from '../../../shared/tensor.ts';

export { encodeNpy } from '../../../shared/tensor-saving.ts';

const MAGIC = Buffer.from('\x93NUMPY', 'latin1');
const MAX_HEADER_BYTES = 64 * KIB;

/** Reads NumPy's format. Throws a plain Error with the reason. */
export function decodeNpy(name: string, file: Buffer): Tensor {
  if (file.length < 12 || !file.subarray(0, MAGIC.length).equals(MAGIC)) {
    throw new Error('it does not start as a NumPy array does');
  }
  const headerStart = file[6] === 1 ? 10 : 12;
  const dataStart = headerStart + (file[6] === 1 ? file.readUInt16LE(8) : file.readUInt32LE(8));
  if (dataStart - headerStart > MAX_HEADER_BYTES) throw new Error('its header has over 64 KiB');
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
