import { z } from 'zod';
import { parseOrThrow } from '../../../shared/errors.ts';
import { pack } from '../../../shared/packing.ts';
import {
  edgeSchema,
  MANIFEST_VERSION,
  MAX_EDGES,
  placementRulesSchema,
  type BlobRef,
  type Block,
  type Manifest,
  type NamedStage,
} from '../manifest.ts';
import { readTensorFile } from '../tensor-files.ts';
import { checkWiring, invalidManifest } from '../wiring.ts';
import type { Job, NamedManifest } from './job.ts';
import { besideFile } from './model-files.ts';
import { ingestGraph, storeBlock } from './onnx-graph.ts';

export const MAX_STAGES = 64;

const stageSchema = z.strictObject({
  ...placementRulesSchema.shape,
  graph: z.string().min(1),
  description: z.string().optional(),
  example_inputs: z.string().optional(),
  example_outputs: z.string().optional(),
});

const fileSchema = z.object({
  version: z.literal(1, 'this Stagecoach reads version 1'),
  name: z.string().min(1).optional(),
  stages: z.record(z.string(), stageSchema),
  edges: z.array(edgeSchema).max(MAX_EDGES),
});

/** Parses a manifest that a user has written into `file`. */
export function parseUserManifest<Schema extends z.ZodType>(
  schema: Schema,
  json: unknown,
  file: string,
): z.output<Schema> {
  const remedy = 'docs/models.md describes the format.';
  return parseOrThrow(schema, json, { code: 'manifest_invalid', subject: file, remedy });
}

/** `json` is the manifest, and `file` the place that its paths are relative to. */
export async function importStageGraph(
  job: Job,
  file: string,
  json: unknown,
): Promise<NamedManifest> {
  const { name: modelName, stages, edges } = parseUserManifest(fileSchema, json, file);
  const entries = Object.entries(stages);
  if (entries.length === 0 || entries.length > MAX_STAGES)
    throw invalidManifest(`it has ${entries.length} stages, and needs 1 to ${MAX_STAGES}`);
  const imported: { stage: NamedStage; block: Block }[] = [];
  for (const [name, entry] of entries) {
    if (name === '' || name.includes('.') || name === 'input' || name === 'output') {
      const remedy = 'Use a name without dots, other than "input" and "output".';
      throw invalidManifest(`a stage is called "${name}"`, remedy);
    }
    const model = await ingestGraph(job, besideFile(file, entry.graph));
    const block = await storeBlock(job.blobs, model);
    const stage = {
      ...placementRulesSchema.parse(entry),
      name,
      example_inputs: await storeExamples(job, file, entry.example_inputs),
      example_outputs: await storeExamples(job, file, entry.example_outputs),
    };
    imported.push({ stage, block });
  }
  const ports = imported.map(({ stage, block }) => ({ ...block, name: stage.name }));
  const { order, inputs, outputs } = checkWiring(ports, edges);
  imported.sort((a, b) => order.indexOf(a.stage.name) - order.indexOf(b.stage.name));
  const manifest: Manifest = {
    kind: 'stage_graph',
    version: MANIFEST_VERSION,
    blocks: imported.map(({ block }) => block),
    notes: [],
    inputs,
    outputs,
    stages: imported.map(({ stage }) => stage),
    edges,
  };
  return { manifest, name: modelName };
}

/** Stores the tensors of an `.npz` that the manifest `file` names. */
export async function storeExamples(
  { files, blobs }: Job,
  file: string,
  location: string | undefined,
): Promise<BlobRef | undefined> {
  if (location === undefined) return undefined;
  const npz = await files.open(besideFile(file, location));
  return blobs.write([pack(await readTensorFile(npz, { format: '.npz' }))]);
}
