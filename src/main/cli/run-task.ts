// `run` with texts, pictures or sounds: it does the model's task, and shows the result.
import fs from 'node:fs';
import path from 'node:path';
import { codeOf, StagecoachError } from '../../shared/errors.ts';
import { at } from '../../shared/lists.ts';
import { speechFormatOf } from '../../shared/speech.ts';
import { srtOf, vttOf } from '../../shared/subtitles.ts';
import {
  describeAdded,
  parameterFromText,
  replyOf,
  type Label,
  type Speech,
  type TaskResults,
} from '../../shared/tasks.ts';
import { withHost, type Context } from './session.ts';
import { table } from './terminal.ts';

export interface TaskOptions {
  readonly input: readonly string[];
  readonly text: readonly string[];
  readonly parameter: readonly string[];
  readonly output?: string;
}

const SHOWN_CHARACTERS = 80;
const SUBTITLES = new Map([
  ['srt', srtOf],
  ['vtt', vttOf],
]);
/** The task refuses these by name, so no such file gets WAV in it. */
const UNWRITTEN_SOUND = /^(m4a|mp4|webm|wma|aiff?)$/;

const shown = (score: number): string => score.toFixed(4);
const orNothing = (rows: string[][]): string => (rows.length > 0 ? table(rows) : 'Nothing found.');
const inline = (labels: readonly Label[]): string =>
  labels.map(({ label, score }) => `${label} ${shown(score)}`).join(', ');

function shortened(text: string): string {
  const line = text.replace(/\s+/g, ' ').trim();
  return line.length > SHOWN_CHARACTERS ? `${line.slice(0, SHOWN_CHARACTERS).trimEnd()}…` : line;
}

/** A text for each result. `names` are the texts and the files that were given. */
function describe(all: TaskResults, names: readonly string[]): string[] {
  switch (all.task) {
    case 'feature-extraction':
      return all.results.map((vector) => vector.join(' '));
    case 'text-ranking':
      return all.results.map((ranked) =>
        orNothing(ranked.map(({ index, score }) => [shown(score), at(names, index + 1)])),
      );
    case 'text-classification':
    case 'image-classification':
      return all.results.map((labels) =>
        table(labels.map(({ label, score }) => [shown(score), label])),
      );
    case 'token-classification':
      return all.results.map((entities) =>
        orNothing(
          entities.map((entity) => [
            shown(entity.score),
            'entity' in entity ? entity.entity : entity.entity_group,
            `${entity.start}–${entity.end}`,
            entity.word,
            describeAdded(entity, inline),
          ]),
        ),
      );
    case 'object-detection':
      return all.results.map((found) =>
        orNothing(
          found.map(({ score, label, box, ...added }) => [
            shown(score),
            label,
            `(${box.xmin}, ${box.ymin}) to (${box.xmax}, ${box.ymax})`,
            describeAdded(added, inline),
          ]),
        ),
      );
    case 'automatic-speech-recognition':
      return all.results.map(({ text, chunks }) =>
        chunks?.length
          ? table(
              chunks.map((chunk) => [
                chunk.timestamp.map((time) => time.toFixed(2)).join('–'),
                chunk.text.trim(),
              ]),
            )
          : text.trim(),
      );
    case 'text-to-speech':
      return [];
  }
}

export function parametersOf(pairs: readonly string[]): Record<string, unknown> {
  const entries = pairs.map((pair): [string, unknown] => {
    const split = pair.indexOf('=');
    if (split > 0) return [pair.slice(0, split), parameterFromText(pair.slice(split + 1))];
    const remedy = 'Write it as NAME=VALUE, as in top_k=3.';
    throw new StagecoachError('invalid_request', `The parameter "${pair}" has no value.`, remedy);
  });
  return Object.fromEntries(entries);
}

/** A name with an extension is a file. Anything else is a folder, as it is for tensors. */
const isFile = (output: string): boolean =>
  path.extname(output) !== '' && !fs.statSync(output, { throwIfNoEntry: false })?.isDirectory();

/** Writes to the file that `output` names, or else under a free name in that folder. */
function save(output: string, stem: string, extension: string, data: Uint8Array | string): string {
  fs.mkdirSync(isFile(output) ? path.dirname(output) : output, { recursive: true });
  if (isFile(output)) {
    fs.writeFileSync(output, data);
    return path.resolve(output);
  }
  for (let count = 1; ; count++) {
    const file = path.resolve(output, `${stem}${count > 1 ? `-${count}` : ''}.${extension}`);
    try {
      fs.writeFileSync(file, data, { flag: 'wx' });
      return file;
    } catch (error) {
      if (codeOf(error) !== 'EEXIST') throw error;
    }
  }
}

function saveSpeech(recordings: readonly Speech[], output = '.'): { file: string }[] {
  return recordings.map(({ audio, ...facts }, index) => {
    const { dir, name, ext } = path.parse(output);
    const isFurther = index > 0 && isFile(output);
    const place = isFurther ? path.join(dir, `${name}-${index + 1}${ext}`) : output;
    const extension = facts.content_type.replace(/^audio\/|;.*/g, '').replace('mpeg', 'mp3');
    return { file: save(place, 'speech', extension, audio), ...facts };
  });
}

/** What an output file's extension asks of a task. */
function parametersFor(extension: string): Record<string, unknown> {
  if (SUBTITLES.has(extension)) return { return_timestamps: true };
  const format = UNWRITTEN_SOUND.test(extension) ? extension : speechFormatOf(`.${extension}`);
  return format ? { format } : {};
}

function subtitlesOf(all: TaskResults, extension: string): string | undefined {
  if (all.task !== 'automatic-speech-recognition') return undefined;
  return SUBTITLES.get(extension)?.(at(all.results, 0).chunks ?? []);
}

export function runTask(context: Context, model: string, options: TaskOptions): Promise<void> {
  const { terminal } = context;
  const { input: files, text: texts, output } = options;
  const extension =
    output !== undefined && isFile(output) ? path.extname(output).slice(1).toLowerCase() : '';
  const parameters = { ...parametersFor(extension), ...parametersOf(options.parameter) };
  if (SUBTITLES.has(extension) && files.length > 1)
    throw new StagecoachError(
      'invalid_request',
      'Subtitles are of one recording.',
      'Give one --input.',
    );
  // A wrong path is reported before any model loads.
  for (const file of files) fs.accessSync(file);
  const inputs = [...texts, ...files.map((file) => ({ path: path.resolve(file) }))];
  const names = [...texts.map(shortened), ...files];
  return withHost(context, 'dial', async (call) => {
    const all = await call('task', { model, path: path.resolve(model), inputs, parameters });
    const { task, notes, stages } = all;
    const isList = all.results.length > 1;
    for (const note of terminal.isJson ? [] : notes) terminal.log(note);
    if (all.task === 'text-to-speech') {
      const saved = saveSpeech(all.results, output);
      const lines = saved.map(({ file }) => `Wrote ${file}`);
      terminal.result({ task, result: isList ? saved : saved[0], notes, stages }, lines.join('\n'));
      return;
    }
    const result = replyOf(all, isList);
    const readable = describe(all, names)
      .map((text, index) => (isList ? `${at(names, index)}\n${text}` : text))
      .join('\n\n');
    const content =
      subtitlesOf(all, extension) ?? `${extension === 'txt' ? readable : JSON.stringify(result)}\n`;
    const file = output && save(output, 'result', 'json', content);
    terminal.result({ task, result, file, notes, stages }, readable);
  });
}
