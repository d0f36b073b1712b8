// What the passes for our kernels share: checks of a node, and the way to add one of ours.
import type { NodeProto, TensorProto } from 'onnx-buf';
import { KERNEL_DOMAIN, KERNEL_PREFIX } from '../../../shared/kernels.ts';
import { DTYPES, elementCount } from '../../../shared/tensor.ts';
import type { Attributes } from '../nodes.ts';
import type { Edit } from './edit.ts';

export const FLOAT = DTYPES.float32.onnx;
export const HALF = DTYPES.float16.onnx;

/** `operator` is a name, or `DOMAIN:NAME`. A model's own function may share a name with any operator. */
export function is(node: NodeProto | undefined, operator: string): boolean {
  return node !== undefined && [node.domain, node.opType].filter(Boolean).join(':') === operator;
}

/** Whether each of a node's attributes is one that we read, or has a value that changes nothing. */
export function hasOnly(
  node: NodeProto,
  read: readonly string[],
  neutral: Partial<Record<string, bigint[]>> = {},
): boolean {
  const names = new Set(node.attribute.map(({ name }) => name));
  return (
    names.size === node.attribute.length &&
    node.attribute.every(({ name, i }) => read.includes(name) || neutral[name]?.includes(i))
  );
}

export function holds(tensor: TensorProto | undefined, type: number, count: number): boolean {
  return tensor?.dataType === type && elementCount(tensor.dims.map(Number)) === count;
}

/** Our kernels take float32. The runtime widens a constant once, as it loads. */
export function widened(edit: Edit, name: string, type: number): string {
  if (name === '' || type === FLOAT) return name;
  return edit.node('Cast', [name], `${KERNEL_PREFIX}${name}/wide`, { to: BigInt(FLOAT) });
}

/** Adds one of our operators, whose output the graph knows as `output`, of the given type. */
export function addKernel(
  edit: Edit,
  operator: string,
  inputs: readonly string[],
  [output, type]: readonly [string, number],
  attributes: Attributes,
): void {
  const given = inputs.slice(0, inputs.findLastIndex(Boolean) + 1);
  const wide = type === FLOAT ? output : `${KERNEL_PREFIX}${output}/wide`;
  edit.node(`${KERNEL_DOMAIN}:${operator}`, given, wide, attributes);
  if (type !== FLOAT) edit.node('Cast', [wide], output, { to: BigInt(type) });
}
