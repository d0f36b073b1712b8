import { setImmediate } from 'node:timers/promises';
import { create } from '@bufbuild/protobuf';
import { ModelProtoSchema } from 'onnx-buf';
import { z } from 'zod';
import { sum } from '../../shared/lists.ts';
import { byteCount, elementCount } from '../../shared/tensor.ts';
import { readJson } from '../home/text-files.ts';
import { packagePath } from '../programs/installation.ts';
import { sharedCachesOf } from './cut/shared-caches.ts';
import { architectureOf, type Architecture } from './families/architecture.ts';
import { externalTensor, storedIn } from './layers/decoder.ts';
import type { Graph, Stored, Value } from './layers/graph.ts';
import {
  MANIFEST_VERSION,
  type ActivationsInfo,
  type Block,
  type LanguageManifest,
  type Model,
} from './manifest.ts';
import { makeNode } from './nodes.ts';
import { footprintOf, readBytesOf } from './sources/footprint.ts';

const catalogueSchema = z.array(z.object({ source: z.string(), config: z.unknown() }));

export interface Offer {
  readonly source: string;
  readonly parameters: number;
  /** What importing would make, as far as sizes go. It can be planned, but has no files. */
  readonly model: Model;
}

let offers: Promise<readonly Offer[]> | undefined;

/** The published checkpoints that the UI suggests. Their outlines are worked out only once. */
export function readCatalogue(): Promise<readonly Offer[]> {
  return (offers ??= outlineCatalogue());
}

/** Describing all the models at once would stall the host, so its event loop gets a turn between steps. */
async function outlineCatalogue(): Promise<Offer[]> {
  const entries = catalogueSchema.parse(readJson(packagePath('resources', 'catalogue.json')));
  const outlined: Offer[] = [];
  for (const { source, config } of entries) {
    const architecture = await setImmediate(architectureOf(config));
    const manifest = await setImmediate(outlineOf(architecture));
    const name = source.slice(source.indexOf('/') + 1);
    outlined.push({
      source,
      parameters: sum([...architecture.shapes.values()].map(elementCount)),
      model: { id: source, name, manifest, isPrivate: false },
    });
  }
  return outlined;
}

function outlineOf(architecture: Architecture): LanguageManifest {
  const logits = architecture.describe(architecture.defaultQuantization);
  const nothing = { hash: '', bytes: 0 };
  return {
    kind: 'language',
    version: MANIFEST_VERSION,
    blocks: outlineBlocks(logits.graph),
    notes: [],
    token_input: { name: '', dtype: 'int64' },
    feeds: [],
    logits: '',
    in_place: true,
    batches: true,
    takes_one_token: false,
    context_limit: architecture.contextLimit,
    hidden_size: architecture.hiddenSize,
    vocabulary_size: logits.width,
    tokenizer: nothing,
    tokenizer_config: nothing,
    end_tokens: [],
    sampling: {},
  };
}

/** Stands in for the hash of a file. A tied embedding and head get the same one. */
const nameOfFile = ({ name, source }: Stored): string =>
  'piece' in source ? [...source.tensors, source.piece].join() : name;

const portsOf = (...values: (Value | undefined)[]): ActivationsInfo[] =>
  values.flatMap((value) =>
    value ? [{ name: value.name, dtype: 'float32' as const, shape: [value.width] }] : [],
  );

/** The blocks that import would cut this graph into. */
export function outlineBlocks(graph: Graph): Block[] {
  const byName = new Map(storedIn(graph).map((stored) => [stored.name, stored]));
  // Layers of the same sizes are measured once, which keeps the host's event loop free.
  const measured = new Map<string, Pick<Block, 'read_bytes' | 'footprint'>>();
  const attentions = graph.blocks
    .flatMap(({ nodes }) => nodes)
    .filter(([operator]) => operator.endsWith(':GroupQueryAttention'));
  const withSharing = sharedCachesOf(attentions.map((one) => makeNode(...one)));
  return graph.blocks.map(({ nodes, state, output }, index) => {
    const read = new Set(nodes.flatMap(([, inputs]) => inputs));
    const stored = [...read].flatMap((name) => byName.get(name) ?? []);
    const weights = stored.map((one) => ({
      hash: nameOfFile(one),
      bytes: byteCount(one.dtype, one.shape),
    }));
    const sizes = weights.map(({ bytes }) => bytes).join();
    let costs = measured.get(sizes);
    if (!costs) {
      const node = nodes.map((one) => makeNode(...one));
      const initializer = stored.map((one) => externalTensor(one, nameOfFile(one)));
      const model = create(ModelProtoSchema, { graph: { node, initializer } });
      costs = { read_bytes: readBytesOf(model, weights), footprint: footprintOf(model, weights) };
      measured.set(sizes, costs);
    }
    const made = new Set(nodes.flatMap(([, , outputs]) => outputs));
    const taken = [...graph.handedOn].filter(({ name }) => read.has(name) && !made.has(name));
    const activations = portsOf(
      output,
      ...[...graph.handedOn].filter(({ name }) => made.has(name)),
    );
    return {
      graph: { hash: '', bytes: 0 },
      weights,
      inputs: portsOf(graph.blocks[index - 1]?.output, ...taken),
      outputs: activations,
      layers: index > 0 && output ? 1 : 0,
      state: state.map(withSharing),
      activations,
      ...costs,
    };
  });
}
