import { z } from 'zod';
import { StagecoachError } from '../../../../shared/errors.ts';
import type { TaskSettings } from '../../../../shared/task-settings.ts';
import type { GraphManifest } from '../../manifest.ts';
import { withEmbedding } from '../encoder.ts';
import type { Job } from '../job.ts';
import { Unserved, type Clues, type TaskReader } from './reader.ts';
import * as registry from './registry.ts';

const READERS: readonly TaskReader[] = Object.values(registry);

const configSchema = z
  .looseObject({ architectures: z.array(z.string()).optional().catch(undefined) })
  .catch({});

async function readerFor(clues: Clues): Promise<TaskReader | undefined> {
  if (clues.said) return READERS.find(({ name }) => name === clues.said?.name);
  for (const reader of READERS) if (await reader.recognizes(clues)) return reader;
  return undefined;
}

/**
 * Gives a graph the task that the owner has `said`, or else the one that its files tell. A graph whose
 * files promise a task that can't be served still runs on tensors, and gets a note.
 */
export async function withTask(
  job: Job,
  manifest: GraphManifest,
  file: string,
  said?: TaskSettings,
): Promise<GraphManifest> {
  const config = configSchema.parse(await job.files.jsonNear(file, 'config.json'));
  const { inputs, outputs } = manifest;
  const architecture = config.architectures?.[0] ?? '';
  const clues = { job, file, inputs, outputs, config, architecture, said };
  const reader = await readerFor(clues);
  if (!reader) return manifest.kind === 'graph' ? withEmbedding(job, manifest, file) : manifest;
  try {
    return { ...manifest, task: await reader.read(clues) };
  } catch (error) {
    if (!(error instanceof Unserved)) throw error;
    const message = `It can't do ${reader.name}: ${error.message}.`;
    if (said) throw new StagecoachError('invalid_request', message, 'See docs/tasks.md.', 'task');
    return { ...manifest, notes: [...manifest.notes, message] };
  }
}
