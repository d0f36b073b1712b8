import fs from 'node:fs';
import path from 'node:path';
import { Blobs } from '../../src/main/models/blobs.ts';
import { parseManifest } from '../../src/main/models/manifest.ts';
import { importModel } from '../../src/main/models/sources/import-model.ts';
import type { ImportRequest } from '../../src/main/models/sources/job.ts';
import { newFolder } from './folders.ts';

/** Imports in this process, as the import program does, and reads the manifest as the store does. */
export async function importHere(source: string, options: Partial<ImportRequest> = {}) {
  const stagingFolder = newFolder();
  try {
    const folders = { stagingFolder, downloadFolder: stagingFolder, storeFolder: stagingFolder };
    const request = { source, ...folders, ...options };
    const { id, name, notes } = await importModel(request, () => {});
    const blobs = new Blobs(path.join(stagingFolder, 'blobs'));
    return { id, name, notes, manifest: parseManifest(id, await blobs.read(id)) };
  } finally {
    // A refused tar may still be writing. The host ends the import program first.
    await fs.promises.rm(stagingFolder, { recursive: true, maxRetries: 5 });
  }
}
