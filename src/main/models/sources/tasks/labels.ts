import { z } from 'zod';
import { parseLabels } from '../../../../shared/labels.ts';
import { labelsSchema, MAX_LABELS } from '../../../../shared/task-settings.ts';
import { readText } from '../../../home/text-files.ts';
import { besideFile } from '../model-files.ts';
import { Unserved, type Clues } from './reader.ts';

const id2labelSchema = z.record(z.string().regex(/^\d+$/), z.coerce.string());

async function namedLabels({
  job,
  file,
  config,
  said,
  earlier,
}: Clues): Promise<string[] | undefined> {
  if (Array.isArray(said?.labels)) return said.labels;
  if (said?.labels !== undefined) {
    const name = besideFile(file, said.labels);
    return parseLabels(readText(await job.files.open(name)), name);
  }
  const byId = id2labelSchema.safeParse(config.id2label).data;
  if (byId && Object.keys(byId).length > 0) return parseLabels(JSON.stringify(byId), 'config.json');
  return earlier && 'labels' in earlier ? earlier.labels : undefined;
}

/**
 * The name of each class: the owner's, or those of `id2label`, or else transformers' "LABEL_0" and so on.
 * `count` is how many classes the graph scores, where it declares that.
 */
export async function labelsOf(clues: Clues, count?: number | string | null): Promise<string[]> {
  const named = await namedLabels(clues);
  const classes = typeof count === 'number' && count > 0 ? count : named?.length;
  if (classes === undefined) throw new Unserved('nothing says which labels it has');
  if (classes > MAX_LABELS) throw new Unserved(`it has over ${MAX_LABELS} classes`);
  if (named && named.length !== classes)
    throw new Unserved(`its graph scores ${classes} classes, and there are ${named.length} labels`);
  const labels = named ?? Array.from({ length: classes }, (_, index) => `LABEL_${index}`);
  if (!labelsSchema.safeParse(labels).success) throw new Unserved('one of its labels is too long');
  return labels;
}
