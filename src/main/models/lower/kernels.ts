// Puts our own CPU kernels (native/) in place of the runtime's operators. A node is replaced only if its
// attributes and weights fit each other exactly. Any other node is left for the runtime to run or refuse.
import { create } from '@bufbuild/protobuf';
import { OperatorSetIdProtoSchema, type ModelProto, type TensorProto } from 'onnx-buf';
import type { DecoderLayout } from '../../../shared/decoder/layout.ts';
import { KERNEL_DOMAIN, KERNEL_PREFIX, LOGIT_ROWS } from '../../../shared/kernels.ts';
import { at } from '../../../shared/lists.ts';
import { externalDataOf, nodesIn, subgraphsOf } from '../../../shared/onnx/walk.ts';
import { DTYPES } from '../../../shared/tensor.ts';
import { Flow } from '../cut/flow.ts';
import { LOGITS_FROM } from '../cut/last-logits.ts';
import { withCalledFunctions } from '../layers/functions.ts';
import { declare, graphOf } from '../ports.ts';
import { Edit, replaceNodes, withEdit } from './edit.ts';
import { pageAttention } from './kernel-attention.ts';
import { pageCrossAttention } from './kernel-cross-attention.ts';
import { is, type Activations, type Decoder } from './kernel-edit.ts';
import { fuseExperts, hasQuantizedExperts } from './kernel-experts.ts';
import { fuseLinears, hasQuantizedProduct } from './kernel-linears.ts';
import { poolRecurrentState } from './kernel-recurrent.ts';
import { roundAtCuts } from './kernel-rounding.ts';

export interface Lowered {
  readonly model: ModelProto;
  readonly layout: DecoderLayout | undefined;
}

/**
 * Undefined unless the model has a quantised matrix that our kernels serve. A decoder comes with its
 * layout, and with the activations that cross the cuts between its blocks.
 */
export function withKernels(
  model: ModelProto,
  layout?: DecoderLayout,
  activations: Activations = new Map(),
): Lowered | undefined {
  if (usesOurNames(model) || !(hasQuantizedProduct(model) || hasQuantizedExperts(model)))
    return undefined;
  const fused = fuseExperts(fuseLinears(model, layout !== undefined, activations), activations);
  const ours = create(OperatorSetIdProtoSchema, { domain: KERNEL_DOMAIN, version: 1n });
  const imported = {
    ...withCalledFunctions(withTablesShared(fused)),
    opsetImport: [...fused.opsetImport, ours],
  };
  if (!layout) return { model: imported, layout };
  const passes = [
    pageAttention,
    pageCrossAttention,
    poolRecurrentState,
    withoutUnreadFeeds,
    packSteps,
  ];
  const rounded = roundAtCuts(imported, activations);
  return passes.reduce((decoder, pass) => pass(decoder), { model: rounded, layout });
}

/** Such a graph could call our operators as it likes, or read the cache, which holds others' texts too. */
function usesOurNames(model: ModelProto): boolean {
  const nodes = nodesIn(model);
  const graphs = [graphOf(model), ...nodes.flatMap(subgraphsOf)];
  const isOurs = (name: string): boolean => name.startsWith(KERNEL_PREFIX);
  return (
    [model.functions, model.opsetImport, nodes]
      .flat()
      .some(({ domain }) => domain === KERNEL_DOMAIN) ||
    nodes.some(({ input, output }) => input.some(isOurs) || output.some(isOurs)) ||
    graphs.some(({ input, output, initializer }) =>
      [input, output, initializer].flat().some(({ name }) => isOurs(name)),
    )
  );
}

/**
 * A tied head and its embedding give the same stored bytes two shapes, and the runtime would map the
 * file once for each. Our product asks only for the right number of bytes, so it takes the embedding's.
 */
function withTablesShared(model: ModelProto): ModelProto {
  const graph = graphOf(model);
  const stored = new Map(graph.initializer.map((tensor) => [tensor.name, tensor]));
  const bytesOf = (tensor: TensorProto | undefined): string | undefined => {
    const place = tensor && externalDataOf(tensor);
    const count = tensor?.dims.reduce((product, size) => product * size, 1n);
    return place && [tensor.dataType, count, place.offset, place.location].join();
  };
  const gathered = graph.node
    .filter(
      (node) =>
        is(node, 'com.microsoft:GatherBlockQuantized') || is(node, `${KERNEL_DOMAIN}:Lookup`),
    )
    .flatMap(({ input }) => input);
  const tables = new Map(gathered.map((name) => [bytesOf(stored.get(name)), name]));
  tables.delete(undefined);
  if (tables.size === 0) return model;
  return replaceNodes(model, (node, edit) => {
    if (!is(node, `${KERNEL_DOMAIN}:Linear`)) return false;
    const input = node.input.map((name) => tables.get(bytesOf(stored.get(name))) ?? name);
    if (input.join() === node.input.join()) return false;
    edit.keep({ ...node, input });
    return true;
  });
}

/** Usually only attention has read the mask, which grows with the text. */
function withoutUnreadFeeds({ model, layout }: Decoder): Decoder {
  const graph = graphOf(model);
  const flow = new Flow(graph);
  const isRead = (name: string): boolean =>
    flow.readersOf(name).length > 0 || graph.output.some((output) => output.name === name);
  const feeds = layout.feeds.filter(({ name }) => isRead(name));
  const unread = new Set(layout.feeds.filter((feed) => !feeds.includes(feed)).map((f) => f.name));
  const input = graph.input.filter(({ name }) => !unread.has(name));
  return { model: { ...model, graph: { ...graph, input } }, layout: { ...layout, feeds } };
}

/**
 * Lets several sequences' tokens run as if they were one text. That is right if only our operators let
 * tokens see each other, and if the graph learns nothing of a text but each token's position.
 */
function packSteps({ model, layout }: Decoder): Decoder {
  const graph = graphOf(model);
  const [slice, ...others] = new Flow(graph).readersOf(LOGITS_FROM.name);
  const feeds = layout.feeds.filter(({ name }) => name !== LOGITS_FROM.name);
  const picksLogits = is(slice, 'Slice') && others.length === 0;
  const packs =
    layout.batches &&
    layout.state.length === 0 &&
    feeds.every(({ role }) => role === 'position_ids' || role === 'rotary_rows') &&
    (layout.logits === null ? slice === undefined : picksLogits);
  if (!packs) return { model, layout };
  const packed = { ...layout, feeds, packs };
  if (!slice) return { model, layout: packed };

  const edit = new Edit();
  for (const node of graph.node) {
    if (node !== slice) edit.keep(node);
    else edit.node('Gather', [at(node.input, 0), LOGIT_ROWS], at(node.output, 0), { axis: 1n });
  }
  const input = graph.input.map((port) =>
    port.name === LOGITS_FROM.name ? declare(LOGIT_ROWS, DTYPES.int32.onnx, [null]) : port,
  );
  return { model: withEdit(model, edit, { input }), layout: packed };
}
