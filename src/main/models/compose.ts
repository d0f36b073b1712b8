import { setImmediate } from 'node:timers/promises';
import type { GraphProto, ModelProto, ValueInfoProto } from 'onnx-buf';
import { HIDDEN_STATE } from '../../shared/decoder/step.ts';
import { at, uniqueBy } from '../../shared/lists.ts';
import { Allowance } from '../../shared/onnx/census.ts';
import { DTYPES } from '../../shared/tensor.ts';
import type { Blobs } from './blobs.ts';
import { elementTypes } from './cut/element-types.ts';
import { Flow } from './cut/flow.ts';
import { findProjection } from './cut/last-logits.ts';
import type { Block, Manifest } from './manifest.ts';
import { renameTensors } from './nodes.ts';
import { blocksOf, portsOf, type BlockRange } from './part.ts';
import { declare, graphOf } from './ports.ts';
import { decodeModel, encodeModel } from './serialization.ts';

const FLOATS: readonly number[] = [DTYPES.float32.onnx, DTYPES.float16.onnx];

export async function readBlock(
  blobs: Blobs,
  block: Block,
  allowance?: Allowance,
): Promise<ModelProto> {
  return decodeModel(await blobs.read(block.graph.hash), allowance);
}

/** The name of the logits, if the range has a language model's head. */
function headLogits(manifest: Manifest, { end }: BlockRange): string | undefined {
  return manifest.kind === 'language' && end === manifest.blocks.length
    ? manifest.logits
    : undefined;
}

/** Joins consecutive blocks into one ONNX model that refers to the stored weights. */
export async function composeGraph(
  blobs: Blobs,
  manifest: Manifest,
  range: BlockRange,
): Promise<Uint8Array> {
  const blocks = blocksOf(manifest, range);
  if (blocks.length === 1 && !headLogits(manifest, range))
    return blobs.read(at(blocks, 0).graph.hash);
  return encodeModel(await composeModel(blobs, manifest, range));
}

export async function composeModel(
  blobs: Blobs,
  manifest: Manifest,
  range: BlockRange,
): Promise<ModelProto> {
  const models: ModelProto[] = [];
  const allowance = new Allowance();
  for (const block of blocksOf(manifest, range))
    models.push(await readBlock(blobs, block, allowance));
  const logits = headLogits(manifest, range);
  if (logits) models.push(...models.splice(-1).map((head) => withHiddenState(head, logits)));
  if (models.length === 1) return at(models, 0);
  const graphs = models.map(graphOf);
  const byName = ({ name }: { name: string }): string => name;
  const pick = (side: 'input' | 'output', ports: { name: string }[]): ValueInfoProto[] => {
    const names = new Set(ports.map(byName));
    const declared = graphs.flatMap((graph) => graph[side]);
    return uniqueBy(declared, byName).filter(({ name }) => names.has(name));
  };
  const { inputs, outputs } = portsOf(manifest, range);
  const joined: GraphProto = {
    ...at(graphs, 0),
    // What several blocks each rebuild, such as masks and constants, is computed once.
    node: uniqueBy(
      graphs.flatMap(({ node }) => node),
      ({ output }) => output.find((name) => name !== ''),
    ),
    initializer: uniqueBy(
      graphs.flatMap(({ initializer }) => initializer),
      byName,
    ),
    valueInfo: uniqueBy(
      graphs.flatMap(({ valueInfo }) => valueInfo),
      byName,
    ),
    input: pick('input', inputs),
    output: pick('output', [...outputs, { name: HIDDEN_STATE }]),
  };
  const functions = uniqueBy(
    models.flatMap((model) => model.functions),
    ({ domain, name, overload }) => JSON.stringify([domain, name, overload]),
  );
  await setImmediate();
  return { ...at(models, 0), graph: joined, functions };
}

/**
 * Makes the hidden state that the head projects an output too. It is renamed, so the graph gains no node.
 * A head that projects quantised activations stays as it is: an output would keep them from fusing.
 */
function withHiddenState(head: ModelProto, logits: string): ModelProto {
  const graph = graphOf(head);
  const flow = new Flow(graph);
  const varying = flow.descendants(graph.input.map(({ name }) => name));
  const hidden = findProjection(flow, varying, logits)?.input[0] ?? '';
  const maker = flow.producerOf(hidden)?.opType;
  const type = elementTypes(graph).get(hidden) ?? 0;
  const isPort = graph.output.some(({ name }) => name === hidden);
  if (!maker || maker === 'DequantizeLinear' || isPort || !FLOATS.includes(type)) return head;
  const rename = (name: string): string => (name === hidden ? HIDDEN_STATE : name);
  return {
    ...head,
    graph: {
      ...graph,
      node: graph.node.map((node) => renameTensors(node, rename)),
      valueInfo: graph.valueInfo.filter(({ name }) => name !== hidden),
      output: [...graph.output, declare(HIDDEN_STATE, type, null)],
    },
  };
}
