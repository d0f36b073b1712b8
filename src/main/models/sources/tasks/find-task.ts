import { z } from 'zod';
import { codeOf, StagecoachError } from '../../../../shared/errors.ts';
import type { TaskSettings } from '../../../../shared/task-settings.ts';
import { NO_EMBEDDINGS, type GraphManifest } from '../../manifest.ts';
import { embeddingOf, looksLikeEncoder } from '../encoder.ts';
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
  { task, embedding, ...bare }: GraphManifest,
  file: string,
  said?: TaskSettings,
  withdrawn?: Clues['withdrawn'],
): Promise<GraphManifest> {
  const { inputs, outputs } = bare;
  const graph = { job, file, inputs, outputs };
  const json = await job.files.jsonNear(file, 'config.json').catch((error: unknown) => {
    // Any program may keep a config.json beside its graph, and tensors need none.
    if (said || looksLikeEncoder(graph) || codeOf(error) !== 'config_unreadable') throw error;
    const note = "It can't do what its config.json may say, since that is not valid JSON.";
    bare.notes = [...bare.notes, note];
  });
  const config = configSchema.parse(json);
  const architecture = config.architectures?.[0] ?? '';
  const clues = { ...graph, config, architecture, said, earlier: task ?? embedding, withdrawn };
  const reader = await readerFor(clues);
  try {
    if (reader) return { ...bare, task: await reader.read(clues) };
    if (!said && !looksLikeEncoder(clues)) return bare;
    const read = await embeddingOf(clues);
    return { ...bare, embedding: read.embedding, notes: [...bare.notes, ...read.notes] };
  } catch (error) {
    if (!(error instanceof Unserved)) throw error;
    const message = `${reader ? `It can't do ${reader.name}: ` : NO_EMBEDDINGS}${error.message}.`;
    if (said) throw new StagecoachError('invalid_request', message, 'See docs/tasks.md.', 'task');
    return { ...bare, notes: [...bare.notes, message] };
  }
}
