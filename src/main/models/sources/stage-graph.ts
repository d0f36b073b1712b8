import { z } from 'zod';
import { parseOrThrow } from '../../../shared/errors.ts';
import { parseLabels } from '../../../shared/labels.ts';
import { pack } from '../../../shared/packing.ts';
import { taskSettingsSchema, type TaskSettings } from '../../../shared/task-settings.ts';
import { readText } from '../../home/text-files.ts';
import {
  edgeSchema,
  MANIFEST_VERSION,
  MAX_EDGES,
  placementRulesSchema,
  type BlobRef,
  type Block,
  type Edge,
  type GraphManifest,
  type NamedStage,
} from '../manifest.ts';
import { faultOf, itemRulesSchema } from '../tasks/for-each.ts';
import type { ManifestTask } from '../tasks/task.ts';
import { readTensorFile } from '../tensor-files.ts';
import { checkWiring, invalidManifest, splitEnd } from '../wiring.ts';
import type { ImportRequest, Job, NamedManifest } from './job.ts';
import { besideFile } from './model-files.ts';
import { ingestGraph, storeBlock } from './onnx-graph.ts';
import { copyStoredGraph } from './stored-graph.ts';
import { withTask } from './tasks/find-task.ts';

export const MAX_STAGES = 64;

const stageSchema = z.strictObject({
  ...placementRulesSchema.shape,
  graph: z.string().min(1).optional(),
  model: z.string().min(1).optional(),
  description: z.string().optional(),
  example_inputs: z.string().optional(),
  example_outputs: z.string().optional(),
  task: taskSettingsSchema.optional(),
  for_each: z.string().optional(),
  ...itemRulesSchema.shape,
});
type Entry = z.infer<typeof stageSchema>;

const fileSchema = z.object({
  version: z.literal(1, 'this Stagecoach reads version 1'),
  name: z.string().min(1).optional(),
  stages: z.record(z.string(), stageSchema),
  edges: z.array(edgeSchema).max(MAX_EDGES).optional(),
  task: taskSettingsSchema.optional(),
});

interface Imported {
  readonly entry: Entry;
  readonly stage: NamedStage;
  readonly block: Block;
  /** Its own task: as it is said, or else as its files or its model tell. */
  readonly taskOf: (
    said?: TaskSettings,
  ) => Promise<Pick<GraphManifest, 'task' | 'embedding' | 'notes'>>;
}

/** Parses a manifest that a user has written into `file`. */
export function parseUserManifest<Schema extends z.ZodType>(
  schema: Schema,
  json: unknown,
  file: string,
): z.output<Schema> {
  const remedy = 'docs/models.md describes the format.';
  return parseOrThrow(schema, json, { code: 'manifest_invalid', subject: file, remedy });
}

/** A file of labels is named relative to the manifest, wherever the graph lies. */
async function withLabels(
  job: Job,
  file: string,
  said: TaskSettings | undefined,
): Promise<TaskSettings | undefined> {
  if (typeof said?.labels !== 'string') return said;
  const name = besideFile(file, said.labels);
  return { ...said, labels: parseLabels(readText(await job.files.open(name)), name) };
}

async function importStage(
  job: Job,
  file: string,
  [name, entry]: [string, Entry],
  request: ImportRequest,
): Promise<Imported> {
  if (name === '' || name.includes('.') || name === 'input' || name === 'output') {
    const remedy = 'Use a name without dots, other than "input" and "output".';
    throw invalidManifest(`a stage is called "${name}"`, remedy);
  }
  if ((entry.graph === undefined) === (entry.model === undefined))
    throw invalidManifest(`the stage "${name}" needs either a "graph" or a "model"`);
  const [stray] = Object.keys(itemRulesSchema.parse(entry));
  if (stray !== undefined && entry.for_each === undefined)
    throw invalidManifest(`the stage "${name}" has "${stray}", which needs "for_each"`);
  const stored =
    entry.model === undefined ? undefined : await copyStoredGraph(job, entry.model, request);
  const graphFile = entry.graph === undefined ? file : besideFile(file, entry.graph);
  const block = stored?.block ?? (await storeBlock(job.blobs, await ingestGraph(job, graphFile)));
  const stage = {
    ...placementRulesSchema.parse(entry),
    name,
    example_inputs: await storeExamples(job, file, entry.example_inputs),
    example_outputs: await storeExamples(job, file, entry.example_outputs),
  };
  const taskOf: Imported['taskOf'] = async (said = entry.task) => {
    if (stored && !said) return { ...stored.facts, notes: [] };
    const { inputs, outputs } = block;
    const alone = { ...EMPTY, ...stored?.facts, blocks: [block], inputs, outputs };
    return withTask(job, alone, graphFile, await withLabels(job, file, said));
  };
  return { entry, stage, block, taskOf };
}

const EMPTY = {
  kind: 'stage_graph' as const,
  version: MANIFEST_VERSION as typeof MANIFEST_VERSION,
  notes: [],
  stages: [],
  edges: [],
};

/** A stage that stands alone has the whole graph's inputs and outputs. */
function edgesAround({ stage, block }: Imported): Edge[] {
  const inputs = block.inputs.filter(({ optional }) => !optional);
  return [
    ...inputs.map(({ name }) => ({ from: `input.${name}`, to: `${stage.name}.${name}` })),
    ...block.outputs.map(({ name }) => ({ from: `${stage.name}.${name}`, to: `output.${name}` })),
  ];
}

/** The graph of the stages that edges connect, with its task. */
async function connect(
  job: Job,
  file: string,
  stages: readonly Imported[],
  given: { edges?: Edge[]; task?: TaskSettings },
): Promise<Extract<GraphManifest, { kind: 'stage_graph' }>> {
  const [first, second] = stages;
  if (!first) throw invalidManifest('every stage has "for_each", so none finds anything');
  if (second && !given.edges) throw invalidManifest('it has no "edges" to connect its stages');
  const misplaced = given.edges && stages.find(({ entry }) => entry.task);
  if (misplaced) {
    const reason = `the stage "${misplaced.stage.name}" has both edges and a "task"`;
    throw invalidManifest(reason, 'Move "task" to the top, where it stands for the whole graph.');
  }
  const edges = given.edges ?? edgesAround(first);
  const ports = stages.map(({ stage, block }) => ({ ...block, name: stage.name }));
  const { order, inputs, outputs } = checkWiring(ports, edges);
  const sorted = stages.toSorted(
    (a, b) => order.indexOf(a.stage.name) - order.indexOf(b.stage.name),
  );
  const graph = {
    ...{ ...EMPTY, inputs, outputs, edges },
    blocks: sorted.map(({ block }) => block),
    stages: sorted.map(({ stage }) => stage),
  };
  const { task, embedding, notes } = given.edges
    ? await withTask(job, graph, file, await withLabels(job, file, given.task))
    : await first.taskOf(given.task);
  return { ...graph, task, embedding, notes };
}

/** `json` is the manifest, and `file` the place that its paths are relative to. */
export async function importStageGraph(
  job: Job,
  file: string,
  json: unknown,
  request: ImportRequest,
): Promise<NamedManifest> {
  const { name, stages, edges, task } = parseUserManifest(fileSchema, json, file);
  const entries = Object.entries(stages);
  if (entries.length === 0 || entries.length > MAX_STAGES)
    throw invalidManifest(`it has ${entries.length} stages, and needs 1 to ${MAX_STAGES}`);
  const ends = (edges ?? []).flatMap(({ from, to }) => [splitEnd(from).stage, splitEnd(to).stage]);
  const wired = entries.find(([own, entry]) => entry.for_each !== undefined && ends.includes(own));
  if (wired) throw invalidManifest(`the stage "${wired[0]}" has both edges and "for_each"`);
  const imported: Imported[] = [];
  for (const entry of entries) imported.push(await importStage(job, file, entry, request));

  const connected = imported.filter(({ entry }) => entry.for_each === undefined);
  const manifest = await connect(job, file, connected, { edges, task });
  // What each stage finds. The whole graph's findings go by the name of any stage that gives an output.
  const finders = new Map<string, ManifestTask | undefined>();
  for (const { from, to } of manifest.edges)
    if (splitEnd(to).stage === 'output') finders.set(splitEnd(from).stage, manifest.task);
  // The order of a file's keys says nothing, so each stage is put after the one that it follows.
  const depthOf = (own: string | undefined, left = MAX_STAGES): number =>
    own === undefined || left === 0 ? 0 : 1 + depthOf(stages[own]?.for_each, left - 1);
  imported.sort((a, b) => depthOf(a.stage.name) - depthOf(b.stage.name));
  for (const { entry, stage, block, taskOf } of imported) {
    if (entry.for_each === undefined) continue;
    const { task: own, notes } = await taskOf();
    if (!own) {
      const remedy = notes[0] ?? 'Give it a "task", or put its config.json beside it.';
      throw invalidManifest(
        `nothing says what the stage "${stage.name}" does with an item`,
        remedy,
      );
    }
    const each = { ...itemRulesSchema.parse(entry), of: entry.for_each, task: own };
    const fault = faultOf(
      each,
      finders,
      manifest.stages.flatMap(({ for_each: other }) => other ?? []),
    );
    if (fault) throw invalidManifest(`the stage "${stage.name}" ${fault}`);
    manifest.stages.push({ ...stage, for_each: each });
    manifest.blocks.push(block);
    finders.set(stage.name, own);
  }
  return { manifest, name };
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
