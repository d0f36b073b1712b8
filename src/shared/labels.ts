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
const NUMBERED = /^\{?\s*"?(\d+)"?\s*[\s:,;]\s*(\S.*)$/;
const WORDNET_ID = /^n\d{8}\s+(?=\S)/;

function unreadable(file: string, why: string): StagecoachError {
  const remedy = 'Give one label on each line, or a JSON list, in the order of the classes.';
  return new StagecoachError('config_unreadable', `"${file}" ${why}.`, remedy, 'labels');
}

const unquoted = (name: string): string => name.replace(/^(["'])(.*)\1\}?$/, '$2');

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
  // A spreadsheet writes separators for its empty cells.
  const lines = text
    .split(/\r\n|\r|\n/)
    .map((line) => line.replace(/(?<![\s,;])[\s,;]+$|^[\s,;]+$/, '').trim());
  const numbers = lines.map((line) => Number(NUMBERED.exec(line)?.[1]));
  // A label may itself start with a number, as "20 km/h" does. Numbers of classes start at 0.
  const first = numbers.indexOf(0);
  // In "0 stars", "1 star", "2 stars" and so on, the numbers are what tells the labels apart.
  const names = new Set(lines.map((line) => NUMBERED.exec(line)?.[2] ?? line).filter(Boolean));
  const differ = names.size > numbers.filter(Number.isInteger).length / 2;
  if (first >= 0 && differ && (lines.length === 1 || numbers.includes(1)))
    return lines.flatMap((line, place): Row[] => {
      const [, id, name] = NUMBERED.exec(line) ?? [];
      if (name !== undefined) return [[Number(id), unquoted(name)]];
      // What stands above the first class is a heading.
      if (line === '' || place < first) return [];
      throw unreadable(file, `numbers its labels, but not the one in line ${place + 1}`);
    });
  const labels = lines.slice(0, lines.findLastIndex(Boolean) + 1);
  const gap = labels.indexOf('');
  if (gap >= 0) throw unreadable(file, `has an empty line after its label ${gap}`);
  if (/\.[ct]sv$/i.test(file) && labels.some((line) => /^[^"]*[,;\t]/.test(line)))
    throw unreadable(file, 'has several columns, and the first does not number the classes from 0');
  return labels.map((line, id) => [id, unquoted(line.replace(WORDNET_ID, ''))]);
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
