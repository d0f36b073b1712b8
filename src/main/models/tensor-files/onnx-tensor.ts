import { fromBinary } from '@bufbuild/protobuf';
import { TensorProtoSchema, type TensorProto } from 'onnx-buf';
import { takeCensus } from '../../../shared/onnx/census.ts';
import { tensorOf } from '../../../shared/tensor-values.ts';
import {
  byteCount,
  dtypeOfOnnx,
  isShape,
  NO_SHAPE,
  type Dtype,
  type Tensor,
} from '../../../shared/tensor.ts';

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
      : tensorOf('', listedAs, shape, listedValues(proto, dtype)).data;
  if (data.length !== byteCount(dtype, shape)) {
    throw new Error(`its shape needs ${byteCount(dtype, shape)} bytes, and it has ${data.length}`);
  }
  return { name: proto.name, dtype, shape, data };
}

function listedValues(proto: TensorProto, dtype: Dtype): readonly (number | bigint)[] {
  switch (dtype) {
    case 'float32':
      return proto.floatData;
    case 'float64':
      return proto.doubleData;
    case 'int64':
      return proto.int64Data;
    case 'uint32':
    case 'uint64':
      return proto.uint64Data;
    default:
      return proto.int32Data;
  }
}
