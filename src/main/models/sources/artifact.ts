import { z } from 'zod';
import { parseOrThrow, StagecoachError } from '../../../shared/errors.ts';
import { hashFile } from '../blobs.ts';
import type { Manifest } from '../manifest.ts';
import type { Job } from './job.ts';
import { besideFile, ModelFiles } from './model-files.ts';
import { ingestGraph } from './onnx-graph.ts';
import { importPlainGraph } from './plain-graph.ts';
import { storeExamples } from './stage-graph.ts';

const artifactSchema = z.object({
  schema_version: z.literal(1, 'this Stagecoach reads version 1'),
  component: z.string().min(1).optional(),
  files: z.record(z.string(), z.string().regex(/^[0-9a-f]{64}$/i, 'expected a SHA-256')),
  metadata: z.object({ graph_file: z.string(), example_inputs_file: z.string().nullish() }),
});

/** Those of a model's files that a manifest vouches for. */
class ListedFiles extends ModelFiles {
  constructor(
    private readonly all: ModelFiles,
    private readonly listed: ReadonlySet<string>,
  ) {
    super();
  }

  list(): readonly string[] {
    return [...this.listed];
  }

  has(name: string): boolean {
    return this.all.has(name);
  }

  sizeOf(name: string): number {
    return this.all.sizeOf(name);
  }

  discard(name: string): void {
    this.all.discard(name);
  }

  bytesToFetch(name: string): number {
    return this.all.bytesToFetch(name);
  }

  folderForResults(name: string): string | undefined {
    return this.all.folderForResults(name);
  }

  protected fetch(name: string): Promise<string> {
    if (this.listed.has(name)) return this.all.open(name);
    const message = `"${name}" is needed, but the manifest gives no hash for it.`;
    throw new StagecoachError('manifest_invalid', message, 'Add it to the manifest\'s "files".');
  }
}

/** Imports vLLM-Omni's artifact manifest: one graph, whose files must have the hashes that it lists. */
export async function importArtifact(
  job: Job,
  file: string,
): Promise<{ manifest: Manifest; name?: string }> {
  const { component, files, metadata } = parseOrThrow(artifactSchema, await job.files.json(file), {
    code: 'manifest_invalid',
    subject: file,
    remedy: 'docs/models.md describes the format.',
  });
  // A path has many spellings, and its file is hashed only once.
  const verified = new Map<string, string>();
  for (const [location, expected] of Object.entries(files)) {
    const name = besideFile(file, location);
    if (verified.get(name) !== expected.toLowerCase()) await verify(job, name, expected);
    verified.set(name, expected.toLowerCase());
  }
  const listed = { ...job, files: new ListedFiles(job.files, new Set(verified.keys())) };
  const graph = await importPlainGraph(
    listed,
    await ingestGraph(listed, besideFile(file, metadata.graph_file)),
  );
  const examples = await storeExamples(listed, file, metadata.example_inputs_file ?? undefined);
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
