import { create } from '@bufbuild/protobuf';
import {
  AttributeProto_AttributeType as AttributeType,
  AttributeProtoSchema,
  NodeProtoSchema,
  TensorProtoSchema,
  type AttributeProto,
  type GraphProto,
  type NodeProto,
  type TensorProto,
} from 'onnx-buf';
import { DTYPES, type Tensor } from '../../shared/tensor.ts';

/** A bigint is an integer attribute, and a number is a float. */
export type Attributes = Record<string, bigint | number | string | bigint[] | GraphProto>;

function attributeOf([name, value]: [string, Attributes[string]]): AttributeProto {
  const make = (fields: Partial<AttributeProto>): AttributeProto =>
    Object.assign(create(AttributeProtoSchema, { name }), fields);
  if (typeof value === 'bigint') return make({ type: AttributeType.INT, i: value });
  if (typeof value === 'number') return make({ type: AttributeType.FLOAT, f: value });
  if (typeof value === 'string') return make({ type: AttributeType.STRING, s: Buffer.from(value) });
  if (Array.isArray(value)) return make({ type: AttributeType.INTS, ints: value });
  return make({ type: AttributeType.GRAPH, g: value });
}

/** Makes a node. `operator` is a name, or `DOMAIN:NAME`. */
export function makeNode(
  operator: string,
  input: string[],
  output: string[],
  attributes: Attributes = {},
): NodeProto {
  const [opType, domain = ''] = operator.split(':').reverse();
  const attribute = Object.entries(attributes).map(attributeOf);
  return create(NodeProtoSchema, { name: output[0], opType, domain, input, output, attribute });
}

export function inlineTensor({ name, dtype, shape, data }: Tensor): TensorProto {
  return create(TensorProtoSchema, {
    name,
    dataType: DTYPES[dtype].onnx,
    dims: shape.map(BigInt),
    rawData: new Uint8Array(data),
  });
}

export function attributeNamed(node: NodeProto, name: string): AttributeProto | undefined {
  return node.attribute.find((attribute) => attribute.name === name);
}

/** 0 if the node lacks it. */
export function integerAttribute(node: NodeProto, name: string): number {
  return Number(attributeNamed(node, name)?.i ?? 0);
}

export function textAttribute(node: NodeProto, name: string): string | undefined {
  const attribute = attributeNamed(node, name);
  return attribute && Buffer.from(attribute.s).toString();
}

/** A copy of a node that reads and writes its tensors under other names. */
export function renameTensors(node: NodeProto, rename: (name: string) => string): NodeProto {
  return { ...node, input: node.input.map(rename), output: node.output.map(rename) };
}

/** The runtime's fused sums and norms: the norm alone, and which input is the sum's bias. */
export const SKIP_NORMS: Partial<Record<string, { plain: string; biasIndex: number }>> = {
  SkipSimplifiedLayerNormalization: { plain: 'SimplifiedLayerNormalization', biasIndex: 3 },
  SkipLayerNormalization: { plain: 'LayerNormalization', biasIndex: 4 },
};

export function splitSkipNorm(fused: NodeProto): { sums: NodeProto[]; norm: NodeProto } {
  const { plain = '', biasIndex = 0 } = SKIP_NORMS[fused.opType] ?? {};
  const [input = '', skip = '', ...weights] = fused.input.slice(0, biasIndex);
  const bias = fused.input[biasIndex];
  const [normed = '', , , named = ''] = fused.output;
  const total = named || `${normed}/sum`;
  const partial = bias ? `${total}/unbiased` : total;
  const sums = [makeNode('Add', [input, skip], [partial])];
  if (bias) sums.push(makeNode('Add', [partial, bias], [total]));
  const epsilon = attributeNamed(fused, 'epsilon')?.f ?? 1e-12;
  const inputs = [total, ...weights.filter(Boolean)];
  return { sums, norm: makeNode(plain, inputs, [normed], { axis: -1n, epsilon }) };
}
