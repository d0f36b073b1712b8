// Turns the runtime's short convolution and gated delta rule into ours, whose states lie in pools.
import type { NodeProto, TensorProto } from 'onnx-buf';
import {
  isRecurrent,
  type PooledTensor,
  type RecurrentTensor,
} from '../../../shared/decoder/state.ts';
import { KERNEL_PREFIX, TRANSITIONS } from '../../../shared/kernels.ts';
import { at } from '../../../shared/lists.ts';
import { DTYPES } from '../../../shared/tensor.ts';
import { Flow } from '../cut/flow.ts';
import { attributeNamed, integerAttribute, textAttribute } from '../nodes.ts';
import { declare, graphOf } from '../ports.ts';
import { constantsOf, Edit } from './edit.ts';
import {
  addKernel,
  FLOAT,
  hasOnly,
  holds,
  is,
  MOST,
  ownsState,
  withOwnState,
  type Decoder,
} from './kernel-edit.ts';

/** Both operators take their state as this input, and return it as this output. */
const [PAST, PRESENT] = [3, 1];
/** Between `[batch, channels, tokens]` and `[batch, tokens, channels]`. */
const SWAP = [0, 2, 1];

/** Returns the same decoder unless all of its recurrent state can go into pools. */
export function poolRecurrentState(decoder: Decoder): Decoder {
  const graph = graphOf(decoder.model);
  const tensors = new Map(decoder.layout.state.filter(isRecurrent).map((one) => [one.past, one]));
  if (tensors.size === 0) return decoder;
  const [flow, constants] = [new Flow(graph), constantsOf(graph)];
  const pooled: PooledTensor[] = [];
  const edit = new Edit();
  for (const node of graph.node) {
    const state = tensors.get(node.input[PAST] ?? '');
    if (!state) {
      edit.keep(node);
      continue;
    }
    const name = `${KERNEL_PREFIX}state.${pooled.length}`;
    const isReplaced =
      state.dtype === 'float32' &&
      node.output.length === PRESENT + 1 &&
      ownsState(flow, state, node.output[PRESENT]) &&
      (addConvolution(edit, node, state, name, constants) || addDeltaRule(edit, node, state, name));
    if (!isReplaced) return decoder;
    pooled.push({ name, past: state.past, shape: state.shape });
  }
  if (pooled.length !== tensors.size) return decoder;
  const inputs = [
    ...pooled.map(({ name }) => declare(name, FLOAT, [null])),
    declare(TRANSITIONS, DTYPES.int32.onnx, [null, 3]),
  ];
  const { model, layout } = withOwnState(decoder, edit, [...tensors.values()], inputs);
  return { model, layout: { ...layout, pooled } };
}

function addConvolution(
  edit: Edit,
  node: NodeProto,
  { shape }: RecurrentTensor,
  pool: string,
  constants: ReadonlyMap<string, TensorProto>,
): boolean {
  const [input = '', weight = '', bias = ''] = node.input;
  const [channels = 0, kept = 0] = shape;
  const activation = textAttribute(node, 'activation') ?? 'none';
  const fits =
    is(node, 'com.microsoft:CausalConvWithState') &&
    hasOnly(node, ['activation'], { ndim: [1n], state_window: [0n] }) &&
    ['none', 'silu', 'swish'].includes(activation) &&
    shape.length === 2 &&
    channels <= MOST.size &&
    kept < MOST.taps &&
    constants.get(weight)?.dataType === FLOAT &&
    constants.get(weight)?.dims.join() === [channels, 1, kept + 1].join() &&
    (!bias || holds(constants.get(bias), FLOAT, channels));
  if (!fits) return false;
  // Graphs transpose before and after it too, and the runtime drops each such pair.
  const output = at(node.output, 0);
  const own = (suffix: string): string => `${KERNEL_PREFIX}${output}/${suffix}`;
  const inputs = [
    edit.transpose(input, own('input'), SWAP),
    ...[pool, TRANSITIONS, edit.transpose(weight, own('weight'), [2, 1, 0]), bias],
  ];
  addKernel(edit, 'Convolution', inputs, [own('output'), FLOAT], {
    taps: BigInt(kept + 1),
    has_silu: BigInt(activation !== 'none'),
  });
  edit.transpose(own('output'), output, SWAP);
  return true;
}

function addDeltaRule(edit: Edit, node: NodeProto, state: RecurrentTensor, pool: string): boolean {
  const [query = '', key = '', value = '', , decay = '', beta = ''] = node.input;
  const [heads = 0, keySize = 0, valueSize = 0] = state.shape;
  const queryHeads = integerAttribute(node, 'q_num_heads');
  const read = ['q_num_heads', 'kv_num_heads', 'scale', 'update_rule', 'chunk_size'];
  const fits =
    is(node, 'com.microsoft:LinearAttention') &&
    hasOnly(node, read, { state_window: [0n] }) &&
    (textAttribute(node, 'update_rule') ?? 'gated_delta') === 'gated_delta' &&
    state.shape.length === 3 &&
    heads === integerAttribute(node, 'kv_num_heads') &&
    heads <= MOST.heads &&
    queryHeads > 0 &&
    heads % queryHeads === 0 &&
    Math.max(keySize, valueSize) <= MOST.headSize &&
    [query, key, value, decay, beta].every(Boolean);
  if (!fits) return false;
  const scale = attributeNamed(node, 'scale')?.f ?? 0;
  const inputs = [value, pool, TRANSITIONS, query, key, decay, beta];
  addKernel(edit, 'DeltaRule', inputs, [at(node.output, 0), FLOAT], {
    heads: BigInt(heads),
    key_size: BigInt(keySize),
    value_size: BigInt(valueSize),
    scale: scale === 0 ? 1 / Math.sqrt(keySize) : scale,
  });
  return true;
}
