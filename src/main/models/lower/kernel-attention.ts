// Turns `GroupQueryAttention` into our `Attention`, whose cache is in pages.
import type { NodeProto } from 'onnx-buf';
import type { DecoderLayout } from '../../../shared/decoder/layout.ts';
import {
  contentsKeyOf,
  isKv,
  type KvTensor,
  type PagedCache,
} from '../../../shared/decoder/state.ts';
import { KERNEL_PREFIX, pageTableName } from '../../../shared/kernels.ts';
import { at } from '../../../shared/lists.ts';
import { DTYPES } from '../../../shared/tensor.ts';
import { Flow } from '../cut/flow.ts';
import { attributeNamed, integerAttribute } from '../nodes.ts';
import { declare, graphOf } from '../ports.ts';
import { Edit } from './edit.ts';
import {
  addKernel,
  HALF,
  hasOnly,
  is,
  MOST,
  ownsState,
  widened,
  withOwnState,
  type Decoder,
} from './kernel-edit.ts';
import { GQA_INPUT } from './windows.ts';

const READ = [
  ...['num_heads', 'kv_num_heads', 'scale', 'softcap', 'local_window_size'],
  ...['do_rotary', 'rotary_interleaved', 'smooth_softmax'],
];
const NEUTRAL = { causal: [1n], qk_output: [0n], sliding_window_cache: [0n] };

/** Returns the same decoder unless all of its keys and values can go into pages. */
export function pageAttention(decoder: Decoder): Decoder {
  const { model, layout } = decoder;
  const graph = graphOf(model);
  const flow = new Flow(graph);
  const kv = new Map(layout.state.filter(isKv).map((tensor) => [tensor.past, tensor]));
  const shared = new Map<string, PagedCache>();
  let attentions = 0;
  const edit = new Edit();
  for (const node of graph.node) {
    const keys = keysOf(node, kv, layout, flow);
    if (!keys) {
      edit.keep(node);
      continue;
    }
    const { heads, size, window, longest_step } = keys;
    // Layers that share a cache each write the same into it, which is cheap beside attending.
    const name = `${KERNEL_PREFIX}cache.${shared.size}`;
    const cache = shared.get(contentsKeyOf(keys)) ?? { name, heads, size, window, longest_step };
    const values = at(node.input, GQA_INPUT.pastKeys + 1);
    const holds: PagedCache['holds'] = [...(cache.holds ?? []), [keys.past, values]];
    shared.set(contentsKeyOf(keys), { ...cache, holds });
    attentions += 1;
    addAttention(edit, node, keys, cache.name);
  }
  if (!layout.in_place || attentions === 0 || 2 * attentions !== kv.size) return decoder;
  const caches = [...shared.values()];
  const tables = new Set(caches.map(({ window }) => pageTableName(window)));
  const inputs = [
    ...caches.map(({ name }) => declare(name, HALF, [null])),
    ...[...tables].map((name) => declare(name, DTYPES.int32.onnx, [null, null])),
  ];
  const paged = withOwnState(decoder, edit, [...kv.values()], inputs);
  return { model: paged.model, layout: { ...paged.layout, paged: caches } };
}

/** The keys of an attention that our kernel computes just as the runtime's would. */
function keysOf(
  node: NodeProto,
  kv: ReadonlyMap<string, KvTensor>,
  { feeds }: DecoderLayout,
  flow: Flow,
): KvTensor | undefined {
  if (!is(node, 'com.microsoft:GroupQueryAttention') || !hasOnly(node, READ, NEUTRAL))
    return undefined;
  const { input, output } = node;
  const [keys, values] = [0, 1].map((side) => {
    const tensor = kv.get(input[GQA_INPUT.pastKeys + side] ?? '');
    return tensor && ownsState(flow, tensor, output[1 + side]) ? tensor : undefined;
  });
  if (!keys || !values || keys === values) return undefined;
  const heads = integerAttribute(node, 'num_heads');
  const window = integerAttribute(node, 'local_window_size');
  const rotates = integerAttribute(node, 'do_rotary') === 1;
  const positions = input[GQA_INPUT.positions];
  const fits =
    (['heads', 'size', 'dtype', 'window'] as const).every((key) => keys[key] === values[key]) &&
    ['float32', 'float16'].includes(keys.dtype) &&
    keys.heads === integerAttribute(node, 'kv_num_heads') &&
    keys.size <= MOST.headSize &&
    heads > 0 &&
    heads <= MOST.heads &&
    heads % keys.heads === 0 &&
    window <= MOST.window &&
    (keys.window ?? window) === window &&
    Boolean(input[1]) === Boolean(input[2]) &&
    (!rotates || Boolean(input[GQA_INPUT.cosines] && input[GQA_INPUT.sines]));
  const hasOwnPositions =
    rotates &&
    Boolean(positions) &&
    !feeds.some(({ name, role }) => name === positions && role === 'position_ids');
  const hasMore =
    Boolean(output[3]) ||
    input.some((name, index) => name && index >= GQA_INPUT.bias && index !== GQA_INPUT.sinks);
  return fits && !hasOwnPositions && !hasMore ? keys : undefined;
}

function addAttention(edit: Edit, node: NodeProto, keys: KvTensor, cache: string): void {
  const type = DTYPES[keys.dtype].onnx;
  const wide = (index: number): string => widened(edit, node.input[index] ?? '', type);
  const flag = (name: string): boolean => integerAttribute(node, name) === 1;
  const heads = integerAttribute(node, 'num_heads');
  const tables = flag('do_rotary') ? [GQA_INPUT.cosines, GQA_INPUT.sines].map(wide) : ['', ''];
  // A smooth softmax has a sink of 0.
  const zeros = (): string => edit.constant('float32', new Array<number>(heads).fill(0));
  const sinks = wide(GQA_INPUT.sinks) || (flag('smooth_softmax') ? zeros() : '');
  const scale = attributeNamed(node, 'scale')?.f ?? 0;
  const inputs = [...[0, 1, 2].map(wide), cache, pageTableName(keys.window), ...tables, sinks];
  addKernel(edit, 'Attention', inputs, [at(node.output, 0), type], {
    query_heads: BigInt(heads),
    key_heads: BigInt(keys.heads),
    head_size: BigInt(keys.size),
    is_interleaved: BigInt(flag('rotary_interleaved')),
    window: BigInt(Math.max(integerAttribute(node, 'local_window_size'), 0)),
    scale: scale === 0 ? 1 / Math.sqrt(keys.size) : scale,
    cap: attributeNamed(node, 'softcap')?.f ?? 0,
  });
}
