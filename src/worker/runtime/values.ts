import koffi from 'koffi';
import { StagecoachError } from '../../shared/errors.ts';
import { byteCount, DTYPES, dtypeOfOnnx, type Tensor } from '../../shared/tensor.ts';
import { stringAt, type Pointer, type Runtime } from './library.ts';

/** The runtime refuses a null address even for an empty tensor. */
const NO_BYTES = new Uint8Array(new ArrayBuffer(8));

/** An `OrtValue` over a tensor's own bytes, which it keeps from being collected. */
export class Value {
  readonly pointer: Pointer;

  constructor(
    private readonly runtime: Runtime,
    readonly tensor: Tensor,
  ) {
    const { dtype, shape, data } = tensor;
    this.pointer = runtime.get(
      'CreateTensorWithDataAsOrtValue',
      runtime.cpuMemory,
      data.length > 0 ? data : NO_BYTES,
      data.length,
      BigInt64Array.from(shape, BigInt),
      shape.length,
      DTYPES[dtype].onnx,
    );
  }

  release(): void {
    this.runtime.call('ReleaseValue', this.pointer);
  }
}

/** The bytes of a value in the CPU's reach, which are good for as long as the value is. */
export function viewOf(runtime: Runtime, value: Pointer, length: number): Uint8Array {
  if (length === 0) return new Uint8Array();
  return new Uint8Array(koffi.view(runtime.get('GetTensorMutableData', value), length));
}

function dimensionsOf(runtime: Runtime, info: Pointer): number[] {
  const sizes = new BigInt64Array(Number(runtime.get('GetDimensionsCount', info)));
  if (sizes.length > 0) runtime.call('GetDimensions', info, sizes, sizes.length);
  return Array.from(sizes, Number);
}

/** A view of a value that the runtime made. */
export function readValue(runtime: Runtime, name: string, value: Pointer): Tensor {
  const uncarried = (what: string): StagecoachError =>
    new StagecoachError(
      'invalid_request',
      `The output "${name}" is ${what}, which the stage protocol can't carry.`,
      'Export the model with tensors of numbers or booleans as its outputs.',
    );
  if (runtime.get('IsTensor', value) === 0n) throw uncarried('a sequence or a map');
  const info = runtime.get('GetTensorTypeAndShape', value);
  try {
    const elementType = Number(runtime.get('GetTensorElementType', info));
    const dtype = dtypeOfOnnx(elementType);
    if (!dtype) throw uncarried(`of ONNX element type ${elementType}`);
    const shape = dimensionsOf(runtime, info);
    return { name, dtype, shape, data: viewOf(runtime, value, byteCount(dtype, shape)) };
  } finally {
    runtime.call('ReleaseTensorTypeAndShapeInfo', info);
  }
}

/** An input or output as a `load` reply lists it. */
export interface Port {
  readonly name: string;
  readonly type: string;
  readonly shape: (number | string | null)[];
}

/** Reads an `OrtTypeInfo`, and releases it. */
export function takePort(runtime: Runtime, name: string, typeInfo: Pointer): Port {
  try {
    const info = runtime.get('CastTypeInfoToTensorInfo', typeInfo);
    if (info === 0n) return { name, type: 'other', shape: [] };
    const dtype = dtypeOfOnnx(Number(runtime.get('GetTensorElementType', info)));
    const sizes = dimensionsOf(runtime, info);
    const symbols = new BigUint64Array(sizes.length);
    if (sizes.length > 0) runtime.call('GetSymbolicDimensions', info, symbols, sizes.length);
    const shape = sizes.map((size, axis) =>
      size >= 0 ? size : stringAt(symbols[axis] ?? 0n) || null,
    );
    return { name, type: `tensor(${dtype ? DTYPES[dtype].onnxName : 'other'})`, shape };
  } finally {
    runtime.call('ReleaseTypeInfo', typeInfo);
  }
}
