// Turns attention to static state into our `CrossAttention`, whose keys and values are float16, in pages.
import type { NodeProto } from 'onnx-buf';
import { isStatic, type PagedCache, type StaticTensor } from '../../../shared/decoder/state.ts';
import { KERNEL_PREFIX, STATIC_TABLE } from '../../../shared/kernels.ts';
import { at } from '../../../shared/lists.ts';
import { DTYPES } from '../../../shared/tensor.ts';
import { Flow } from '../cut/flow.ts';
import { attributeNamed, integerAttribute } from '../nodes.ts';
import { declare, graphOf } from '../ports.ts';
import { Edit } from './edit.ts';
import {
  addKernel,
  FLOAT,
  HALF,
  hasOnly,
  is,
  MOST,
  withOwnState,
  type Decoder,
} from './kernel-edit.ts';

/** Returns the same decoder unless all of its static state can go into pages. */
export function pageCrossAttention(decoder: Decoder): Decoder {
  const statics = decoder.layout.state.filter(isStatic);
  const [first] = statics;
  const isAlike = ({ dtype, shape }: StaticTensor): boolean =>
    dtype === 'float32' && shape.join() === first?.shape.join();
  if (!first || !statics.every(isAlike)) return decoder;
  const [heads, positions, size] = first.shape;
  if (heads > MOST.heads || size > MOST.headSize || positions > MOST.size) return decoder;

  const graph = graphOf(decoder.model);
  const flow = new Flow(graph);
  const caches: PagedCache[] = [];
  const edit = new Edit();
  for (const node of graph.node) {
    const sources = sourcesOf(node, statics, flow);
    if (!sources || integerAttribute(node, 'num_heads') !== heads) {
      edit.keep(node);
      continue;
    }
    const name = `${KERNEL_PREFIX}static.${caches.length}`;
    caches.push({ name, heads, size });
    const scale = attributeNamed(node, 'scale')?.f ?? 0;
    const inputs = [at(node.input, 0), ...sources, name, STATIC_TABLE];
    addKernel(edit, 'CrossAttention', inputs, [at(node.output, 0), FLOAT], {
      query_heads: BigInt(heads),
      key_heads: BigInt(heads),
      head_size: BigInt(size),
      source_length: BigInt(positions),
      scale: scale === 0 ? 1 / Math.sqrt(size) : scale,
    });
  }
  if (2 * caches.length !== statics.length) return decoder;
  const { model, layout } = withOwnState(decoder, edit, statics, [
    ...caches.map(({ name }) => declare(name, HALF, [null])),
    declare(STATIC_TABLE, DTYPES.int32.onnx, [null, null]),
  ]);
  return {
    model,
    layout: { ...layout, paged_static: { source: first.source, positions, caches } },
  };
}

/** The keys and values of an attention to static state, as they are before they are laid out by heads. */
function sourcesOf(
  node: NodeProto,
  statics: readonly StaticTensor[],
  flow: Flow,
): string[] | undefined {
  const isPlain =
    hasOnly(node, ['num_heads', 'scale']) && node.input.length === 3 && node.output.length === 1;
  if (!is(node, 'com.microsoft:MultiHeadAttention') || !isPlain) return undefined;
  const sources = node.input.slice(1).flatMap((name) => {
    const { past = '', present = '' } = statics.find((tensor) => tensor.past === name) ?? {};
    const transpose = flow.producerOf(present);
    const reshape = flow.producerOf(transpose?.input[0]);
    const isOwn = flow.readersOf(past).length === 1 && flow.readersOf(present).length === 0;
    const order = transpose && attributeNamed(transpose, 'perm')?.ints.join();
    const isByHeads = is(transpose, 'Transpose') && order === '0,2,1,3' && is(reshape, 'Reshape');
    return (isOwn && isByHeads ? reshape?.input[0] : undefined) ?? [];
  });
  return sources.length === 2 && node.input[1] !== node.input[2] ? sources : undefined;
}
