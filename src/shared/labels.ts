// Reads a list of class names, in the forms in which they are published and saved.
import { z } from 'zod';
import { messageOf, StagecoachError } from './errors.ts';
import { MAX_LABELS } from './task-settings.ts';

/** Keras gives each class as its WordNet id and its name. */
const nameSchema = z.union([
  z.string(),
  z.number().transform(String),
  z.tuple([z.string(), z.string()]).transform(([, name]) => name),
]);
const tableSchema = z.union([
  z.array(nameSchema).transform((names) => [...names.entries()]),
  z
    .record(z.string().regex(/^\d+$/), nameSchema)
    .transform((byId) => Object.entries(byId).map(([id, name]): Row => [Number(id), name])),
  z
    .record(z.string(), z.int().nonnegative())
    .transform((byName) => Object.entries(byName).map(([name, id]): Row => [id, name])),
]);
const jsonSchema = z.union([
  z.object({ id2label: tableSchema }).transform(({ id2label }) => id2label),
  z.object({ names: tableSchema }).transform(({ names }) => names),
  z.object({ labels: tableSchema }).transform(({ labels }) => labels),
  tableSchema,
]);

type Row = [id: number, name: string];

/** As in "0 tench", "0: 'tench'," and "0,tench". */
const NUMBERED = /^\{?\s*(\d+)\s*[\s:,;]\s*(\S.*)$/;
const WORDNET_ID = /^n\d{8}\s+(?=\S)/;

function unreadable(file: string, why: string): StagecoachError {
  const remedy = 'Give one label on each line, or a JSON list, in the order of the classes.';
  return new StagecoachError('config_unreadable', `"${file}" ${why}.`, remedy, 'labels');
}

const unquoted = (name: string): string => name.replace(/^(["'])(.*)\1\s*[,}]?$/, '$2');

function rowsOfJson(text: string, file: string): Row[] {
  let json: unknown;
  try {
    json = JSON.parse(text);
  } catch (error) {
    throw unreadable(file, `is not valid JSON: ${messageOf(error)}`);
  }
  const rows = jsonSchema.safeParse(json).data;
  if (!rows) throw unreadable(file, 'holds neither a list of labels nor a table of them by number');
  return rows;
}

function rowsOfLines(text: string, file: string): Row[] {
  const lines = text.split(/\r\n|\r|\n/).map((line) => line.trim());
  const numbered = lines.filter(Boolean).map((line) => NUMBERED.exec(line));
  // A label may itself start with a number, as "20 km/h" does. Numbers of classes start at 0.
  if (numbered.every((match) => match !== null) && Number(numbered[0]?.[1]) === 0)
    return numbered.map(([, id, name = '']) => [Number(id), unquoted(name)]);
  const gap = lines.indexOf('');
  if (gap >= 0) throw unreadable(file, `has an empty line after its label ${gap}`);
  return lines.map((line, id) => [id, unquoted(line.replace(WORDNET_ID, ''))]);
}

/** `file` is the name that an error shows. A number that a table skips gets transformers' "LABEL_7". */
export function parseLabels(content: string, file: string): string[] {
  const text = content.trim();
  if (text === '') throw unreadable(file, 'has no labels');
  const isJson = /\.json$/i.test(file) || /^(\[\s*["\d]|\{\s*")/.test(text);
  const rows = isJson ? rowsOfJson(text, file) : rowsOfLines(text, file);
  if (rows.length === 0) throw unreadable(file, 'has no labels');
  const labels: (string | undefined)[] = [];
  for (const [id, name] of rows) {
    if (id >= MAX_LABELS) throw unreadable(file, `has more than ${MAX_LABELS} labels`);
    if (labels[id] !== undefined) throw unreadable(file, `has two labels for the class ${id}`);
    labels[id] = name;
  }
  return Array.from(labels, (name, id) => name ?? `LABEL_${id}`);
}
