import { create } from '@bufbuild/protobuf';
import { ValueInfoProtoSchema, type ValueInfoProto } from 'onnx-buf';
import type { TensorInfo } from '../tensor.ts';

export function declare(
  name: string,
  elemType: number,
  shape: Readonly<TensorInfo['shape']>,
): ValueInfoProto {
  const dim = shape?.map((size) => {
    if (size === null) return {};
    return typeof size === 'string'
      ? { value: { case: 'dimParam' as const, value: size } }
      : { value: { case: 'dimValue' as const, value: BigInt(size) } };
  });
  return create(ValueInfoProtoSchema, {
    name,
    type: { value: { case: 'tensorType', value: { elemType, shape: dim && { dim } } } },
  });
}
