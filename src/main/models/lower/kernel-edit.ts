// What the passes for our kernels share: checks of a node, and the way to add one of ours.
import type { ModelProto, NodeProto, TensorProto, ValueInfoProto } from 'onnx-buf';
import type { DecoderLayout } from '../../../shared/decoder/layout.ts';
import type { StateTensor } from '../../../shared/decoder/state.ts';
import { KERNEL_DOMAIN, KERNEL_PREFIX } from '../../../shared/kernels.ts';
import { DTYPES, elementCount } from '../../../shared/tensor.ts';
import type { Flow } from '../cut/flow.ts';
import type { Attributes } from '../nodes.ts';
import { graphOf } from '../ports.ts';
import { withEdit, type Edit } from './edit.ts';

export const FLOAT = DTYPES.float32.onnx;
export const HALF = DTYPES.float16.onnx;

/** The limits of native/. */
export const MOST = { size: 2 ** 24, heads: 1024, headSize: 512, window: 2 ** 31 - 1, taps: 64 };

/** The float32 and float16 tensors that cross a cut anywhere in a model, with their element types. */
export type Activations = ReadonlyMap<string, number>;

export interface Decoder {
  readonly model: ModelProto;
  readonly layout: DecoderLayout;
}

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
  const wide = type === FLOAT ? output : `${KERNEL_PREFIX}${output}/unrounded`;
  edit.node(`${KERNEL_DOMAIN}:${operator}`, given, wide, attributes);
  if (type !== FLOAT) edit.node('Cast', [wide], output, { to: BigInt(type) });
}

/** Whether the node that reads a state tensor, and has this output, is all that touches the tensor. */
export function ownsState(flow: Flow, { past, present }: StateTensor, output?: string): boolean {
  return output === present && flow.readersOf(past).length + flow.readersOf(present).length === 1;
}

/** A decoder with the edit's nodes, in which `inputs` take the place of some state tensors. */
export function withOwnState(
  { model, layout }: Decoder,
  edit: Edit,
  replaced: readonly StateTensor[],
  inputs: readonly ValueInfoProto[],
): Decoder {
  const graph = graphOf(model);
  const gone = new Set(replaced.flatMap(({ past, present }) => [past, present]));
  const stays = ({ name }: ValueInfoProto): boolean => !gone.has(name);
  const ports = {
    input: [...graph.input.filter(stays), ...inputs],
    output: graph.output.filter(stays),
  };
  const state = layout.state.filter(({ past }) => !gone.has(past));
  return { model: withEdit(model, edit, ports), layout: { ...layout, state } };
}
