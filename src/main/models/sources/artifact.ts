import { z } from 'zod';
import { StagecoachError } from '../../../shared/errors.ts';
import { hashFile } from '../blobs.ts';
import type { Job, NamedManifest } from './job.ts';
import { besideFile } from './model-files.ts';
import { ingestGraph } from './onnx-graph.ts';
import { importPlainGraph } from './plain-graph.ts';
import { parseUserManifest, storeExamples } from './stage-graph.ts';

const artifactSchema = z.object({
  schema_version: z.literal(1, 'this Stagecoach reads version 1'),
  component: z.string().min(1).optional(),
  files: z.record(z.string(), z.string().regex(/^[0-9a-f]{64}$/i, 'expected a SHA-256')),
  metadata: z.object({ graph_file: z.string(), example_inputs_file: z.string().nullish() }),
});

/** Imports vLLM-Omni's artifact manifest: one graph, whose files must have the hashes that it lists. */
export async function importArtifact(job: Job, file: string): Promise<NamedManifest> {
  const json = await job.files.json(file);
  const { component, files, metadata } = parseUserManifest(artifactSchema, json, file);
  // A path has many spellings, and its file is hashed only once.
  const verified = new Map<string, string>();
  for (const [location, expected] of Object.entries(files)) {
    const name = besideFile(file, location);
    if (verified.get(name) !== expected.toLowerCase()) await verify(job, name, expected);
    verified.set(name, expected.toLowerCase());
  }
  job.files.vouchedFor = new Set(verified.keys());
  const model = await ingestGraph(job, besideFile(file, metadata.graph_file));
  const graph = await importPlainGraph(job, model);
  const examples = await storeExamples(job, file, metadata.example_inputs_file ?? undefined);
  job.files.vouchedFor = undefined;
  return { manifest: { ...graph, example_inputs: examples }, name: component };
}

async function verify({ files, report }: Job, name: string, expected: string): Promise<void> {
  report({ text: `Checking ${name}` });
  const actual = await hashFile(await files.open(name), files.sizeOf(name));
  if (actual === expected.toLowerCase()) return;
  throw new StagecoachError(
    'file_damaged',
    `"${name}" has the SHA-256 ${actual}; the manifest lists ${expected}.`,
    'Fetch the artifact again, or correct the manifest if you changed the file.',
  );
}
