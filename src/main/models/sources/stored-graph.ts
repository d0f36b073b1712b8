// Takes a model that has been added before as a stage of a stage graph.
import path from 'node:path';
import { StagecoachError } from '../../../shared/errors.ts';
import { at } from '../../../shared/lists.ts';
import { Blobs, readRange } from '../blobs.ts';
import {
  blobsOfBlocks,
  parseManifest,
  textFilesOf,
  type Block,
  type GraphManifest,
} from '../manifest.ts';
import { invalidManifest } from '../wiring.ts';
import type { ImportRequest, Job } from './job.ts';

/** The files keep their hashes, so the store holds them once. */
export async function copyStoredGraph(
  { blobs }: Job,
  name: string,
  { source, graphs = [], storeFolder }: ImportRequest,
): Promise<{ block: Block; facts: Pick<GraphManifest, 'task' | 'embedding'> }> {
  // What comes from the hub starts shared, and would take a private model along.
  if (!path.isAbsolute(source)) {
    const reason = `it comes from the hub, and names the model "${name}" of this PC`;
    throw invalidManifest(reason, 'Download its folder, and add that.');
  }
  const stored =
    graphs.find((model) => model.name === name) ??
    graphs.find(({ aliases }) => aliases.includes(name));
  if (!stored) {
    const message = `The stage graph needs the model "${name}", which has not been added.`;
    const remedy = name.includes('/')
      ? `Add it first: stagecoach add ${name}`
      : `Add it first, with --name ${name}.`;
    throw new StagecoachError('model_not_found', message, remedy);
  }
  const store = new Blobs(storeFolder);
  const manifest = parseManifest(stored.id, await store.read(stored.id));
  if (manifest.kind !== 'graph')
    throw invalidManifest(`"${name}" is not a single graph, so it can't be a stage`);
  const block = manifest.whole ?? at(manifest.blocks, 0);
  for (const { hash, bytes } of [...blobsOfBlocks([block]), ...textFilesOf(manifest)]) {
    await blobs.write(readRange(store.pathOf(hash), 0, bytes), (copy) => {
      if (copy.hash === hash) return;
      const message = `A stored file of "${name}" is damaged.`;
      throw new StagecoachError('file_damaged', message, 'Add that model again.');
    });
  }
  return { block, facts: { task: manifest.task, embedding: manifest.embedding } };
}
