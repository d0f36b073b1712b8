import { create } from '@bufbuild/protobuf';
import { TensorProtoSchema, type GraphProto, type TensorProto } from 'onnx-buf';
import { INLINE_LIMIT_BYTES } from '../../../shared/onnx/model-file.ts';
import { externalDataOf, externalFields } from '../../../shared/onnx/walk.ts';
import { valuesOf } from '../../../shared/tensor-values.ts';
import { DTYPES, type Tensor } from '../../../shared/tensor.ts';
import type { Blobs } from '../blobs.ts';
import { inlineTensor } from '../nodes.ts';

/** A graph's float32 initializers, less those that are only the defaults of inputs. */
export function floatWeightsOf({ initializer, input }: GraphProto): Map<string, TensorProto> {
  const inputs = new Set(input.map(({ name }) => name));
  return new Map(
    initializer
      .filter(({ name, dataType }) => dataType === DTYPES.float32.onnx && !inputs.has(name))
      .map((tensor) => [tensor.name, tensor]),
  );
}

export const shapeOf = ({ dims }: TensorProto): number[] => dims.map(Number);

/** A copy of a float32 weight's values. Import has given each large weight a blob of its own. */
export async function readWeight(blobs: Blobs, tensor: TensorProto): Promise<Float32Array> {
  const external = externalDataOf(tensor);
  const data = external ? await blobs.read(external.location) : tensor.rawData;
  const values = data.length > 0 ? valuesOf({ dtype: 'float32', data }) : tensor.floatData;
  return new Float32Array(values as ArrayLike<number>);
}

export async function writeWeight(blobs: Blobs, tensor: Tensor): Promise<TensorProto> {
  const { name, dtype, shape, data } = tensor;
  if (data.length <= INLINE_LIMIT_BYTES) return inlineTensor(tensor);
  const { hash, bytes } = await blobs.write([data]);
  const declared = { name, dataType: DTYPES[dtype].onnx, dims: shape.map(BigInt) };
  return create(TensorProtoSchema, { ...declared, ...externalFields(hash, 0, bytes) });
}
