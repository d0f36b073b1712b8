// What the owner's batches do with an item: a model's task, or a chat.
import { createHash } from 'node:crypto';
import fs from 'node:fs';
import path from 'node:path';
import { z } from 'zod';
import { COMPLETION_TOKENS } from '../../shared/bridge.ts';
import { codeOf, parseOrThrow, StagecoachError } from '../../shared/errors.ts';
import { at } from '../../shared/lists.ts';
import { formatSize, MIB } from '../../shared/sizes.ts';
import type { Speech } from '../../shared/tasks.ts';
import { readText } from '../home/text-files.ts';
import type { Model } from '../models/manifest.ts';
import type { Library } from '../network/library.ts';
import { CHAT } from '../tasks/chat.ts';
import { COMPLETION } from '../tasks/completion.ts';
import type { Generator } from '../tasks/generator.ts';
import { readPayload, type Payload } from '../tasks/payload.ts';
import type { TaskRunner } from '../tasks/runner.ts';
import type { Task } from '../tasks/task.ts';
import { taskOf, tasksOf } from '../tasks/tasks.ts';
import type { TextTask } from '../tasks/text/prompt.ts';
import { parseGenerationRequest } from '../tasks/text/request.ts';
import type { Work, WorkOptions } from './attempts.ts';
import { invalidInput, type Content, type Item } from './items.ts';

const LARGEST_FILE_BYTES = { text: 8 * MIB, picture: 32 * MIB };
/** Each has a media program of its own. */
const MOST_RECORDINGS = 16;
/** The fields in which a line's object may have its input. The first that is there counts. */
const INPUT_FIELDS = ['inputs', 'input', 'text', 'path', 'file'];
const PICTURE = /\.(jpe?g|png|webp)$/i;
/** No path is as long, and hardly a picture or a sound in base64 as short. */
const BASE64_FILE = /^data:|^[\w+/=-]{64}[^.]*$/;

const chatSchema = z.looseObject({ system: z.string().optional(), prompt: z.string().optional() });

export interface TaskWorkParts {
  readonly library: Library;
  readonly tasks: TaskRunner;
  readonly generator: Generator;
}

export interface Order {
  readonly model: Pick<Model, 'name' | 'id'>;
  readonly parameters: Readonly<Record<string, unknown>>;
  /** Where results that are files go. */
  readonly fileFolder: string;
}

type Fields = Readonly<Record<string, unknown>>;

const isObject = (value: unknown): value is Fields =>
  value instanceof Object && !Array.isArray(value);

/** The name of what a batch does with a model. Throws if it can do nothing, or not with these parameters. */
export async function checkOrder(
  { tasks }: TaskWorkParts,
  model: Model,
  { task: wanted, parameters }: { task?: string; parameters: Fields },
  signal: AbortSignal,
): Promise<string> {
  const names = tasksOf(model.manifest);
  const failure = {
    code: 'invalid_request',
    subject: 'A parameter',
    remedy: "docs/batches.md lists a batch's parameters.",
  } as const;
  if (!taskOf(model.manifest) && names.includes(CHAT.name)) {
    const fields = parseOrThrow(chatSchema, parameters, failure);
    parseGenerationRequest({ ...fields, system: undefined, prompt: 'x' });
  } else {
    const { task } = await tasks.find(model.name, signal);
    parseOrThrow(task.parameters, parameters, failure);
  }
  if (wanted === undefined || names.includes(wanted)) return wanted ?? at(names, 0);
  const message = `"${model.name}" does ${names.join(' and ')}, not ${wanted}.`;
  throw new StagecoachError('wrong_model_kind', message, 'Leave the task out.', 'task');
}

export function taskWork(
  parts: TaskWorkParts,
  order: Order,
  task: Task | undefined,
): Omit<Work, 'items'> {
  const { store } = parts.library;
  // The model may be renamed while the batch runs, or its name given to another.
  const modelName = (): string => {
    const { name, id } = order.model;
    if (store.has(name) && store.entry(name).id === id) return name;
    if (store.has(id)) return store.entry(id).name;
    const message = `The batch's model "${name}" has been removed or replaced.`;
    throw new StagecoachError('model_not_found', message, 'Add it again to go on.');
  };
  if (!task) {
    return {
      isSmall: () => false,
      run: async (items, options) => [
        await answer(parts.generator, modelName(), order.parameters, at(items, 0), options),
      ],
    };
  }
  const makesFiles = task.name === 'text-to-speech';
  return {
    mostAtOnce: task.takes === 'sound' ? MOST_RECORDINGS : undefined,
    isSmall: ({ content }) =>
      task.takes === 'text' && !makesFiles && content.kind === 'line' && isOneInput(content.value),
    async run(items, { note, ...options }) {
      const payloads = items.map(({ content }) => payloadOf(task, content));
      const { parameters: own, isList } = at(payloads, 0);
      const request = {
        inputs: payloads.flatMap(({ inputs }) => inputs),
        parameters: { ...order.parameters, ...own },
      };
      const found = await parts.tasks.find(modelName(), options.signal);
      const done = await parts.tasks.run(found, request, options);
      done.notes.forEach(note);
      const results =
        done.task === 'text-to-speech'
          ? await Promise.all(
              done.results.map((speech, index) =>
                saved(speech, order.fileFolder, at(items, 0), index),
              ),
            )
          : [...done.results];
      return isList ? [results] : results;
    },
  };
}

function isOneInput(value: unknown): boolean {
  if (!isObject(value)) return typeof value === 'string';
  return !value.parameters && !INPUT_FIELDS.some((name) => Array.isArray(value[name]));
}

/** A line's object may have more fields, such as an id, which only the output repeats. */
function inputOf(value: unknown): unknown {
  if (!isObject(value)) return value;
  const { text, text_pair, query, documents } = value;
  if (documents !== undefined) return { query, documents };
  if (text_pair !== undefined) return { text, text_pair };
  const field = INPUT_FIELDS.find((name) => value[name] != null);
  if (field !== undefined) return value[field];
  const fields = INPUT_FIELDS.map((name) => `"${name}"`).join(', ');
  throw invalidInput(`The line has none of the fields ${fields}.`, 'See docs/batches.md.');
}

function checkSize(file: string, kind: keyof typeof LARGEST_FILE_BYTES): string {
  const most = LARGEST_FILE_BYTES[kind];
  if (fs.statSync(file).size <= most) return file;
  const message = `The file is larger than the ${formatSize(most)} that one ${kind} may have.`;
  throw invalidInput(message, 'Split it, or leave it out.');
}

function textOf(file: string): string {
  const text = readText(checkSize(file, 'text')).replace(/\r\n?/g, '\n').trim();
  if (text !== '' && !text.includes('\0')) return text;
  throw invalidInput('The file has no text.', 'Leave it out.');
}

export function payloadOf(task: Task, content: Content): Payload {
  if (content.kind === 'fault') throw content.error;
  const takesText = task.takes === 'text';
  if (content.kind === 'file')
    return { inputs: [takesText ? textOf(content.path) : { path: content.path }], isList: false };
  const { value, folder } = content;
  const inputs = inputOf(value);
  const json = { inputs, parameters: isObject(value) ? value.parameters : undefined };
  if (takesText || typeof inputs !== 'string' || BASE64_FILE.test(inputs))
    return readPayload(task, json);
  // Explorer's "Copy as path" puts quotation marks around it.
  const file = path.resolve(folder, inputs.replace(/^"(.*)"$/, '$1'));
  return { ...readPayload({ takes: 'text' }, json), inputs: [{ path: file }] };
}

/** The file's name follows from the item alone, so an item that is done again leaves no second file. */
async function saved(
  { audio, ...facts }: Speech,
  folder: string,
  { input, content }: Item,
  index: number,
): Promise<object> {
  const hash = createHash('sha256')
    .update(JSON.stringify([input, index]))
    .digest('hex');
  const about = content.kind === 'file' ? path.parse(content.path).name : inputOf(input);
  const words =
    typeof about === 'string' ? (about.slice(0, 40).match(/[\p{L}\p{N}]+/gu) ?? []) : [];
  const type = facts.content_type.replace(/^.*\/(x-)?|;.*/g, '').replace('mpeg', 'mp3');
  const file = path.join(folder, `${[...words, hash.slice(0, 12)].join('-')}.${type}`);
  await fs.promises.mkdir(folder, { recursive: true });
  await fs.promises.writeFile(file, audio, { flush: true });
  return { file, ...facts };
}

/** An item is a user's message, or the body of a request. `prompt` goes before such a message. */
async function answer(
  generator: Generator,
  model: string,
  parameters: Fields,
  { content }: Item,
  { signal, onProgress }: WorkOptions,
): Promise<object> {
  const { system, prompt, ...fields } = chatSchema.parse(parameters);
  const generate = async (task: TextTask, body: Fields): Promise<object> => {
    const defaults = task === COMPLETION && { max_new_tokens: COMPLETION_TOKENS };
    const request = parseGenerationRequest({ ...defaults, ...fields, ...body, model, n: 1 });
    const listener = { task, signal, onProgress, client: 'batch' };
    const choice = at((await generator.answer(request, listener)).choices, 0);
    return {
      generated_text: choice.content,
      ...(choice.reasoning !== '' && { reasoning_content: choice.reasoning }),
      ...(choice.calls.length > 0 && { tool_calls: choice.calls }),
      finish_reason: choice.finishReason,
    };
  };
  const ask = (message: unknown, own: Fields = {}): Promise<object> => {
    const messages = [
      ...(system === undefined ? [] : [{ role: 'system', content: system }]),
      { role: 'user', content: message },
    ];
    return generate(CHAT, { ...own, messages });
  };
  if (content.kind === 'fault') throw content.error;
  if (content.kind === 'file' && PICTURE.test(content.path)) {
    const bytes = await fs.promises.readFile(checkSize(content.path, 'picture'));
    const type = path.extname(content.path).slice(1).toLowerCase().replace('jpg', 'jpeg');
    return ask([
      {
        type: 'image_url',
        image_url: { url: `data:image/${type};base64,${bytes.toString('base64')}` },
      },
      { type: 'text', text: prompt ?? 'Describe this picture.' },
    ]);
  }
  const given = content.kind === 'file' ? textOf(content.path) : content.value;
  // A line of OpenAI's batches has its request in `body`.
  const value = isObject(given) && isObject(given.body) ? given.body : given;
  if (Array.isArray(value)) return generate(CHAT, { messages: value });
  if (isObject(value) && value.messages !== undefined) return generate(CHAT, value);
  if (isObject(value) && value.prompt !== undefined) return generate(COMPLETION, value);
  const [input, own] = [
    inputOf(value),
    isObject(value) && isObject(value.parameters) ? value.parameters : {},
  ];
  if (typeof input !== 'string')
    throw invalidInput('The line has no text.', 'Give a text, or an object with "messages".');
  const text = prompt === undefined ? input : `${prompt}\n\n${input}`;
  return ask(text, own).catch((error: unknown) => {
    if (codeOf(error) !== 'no_chat_template') throw error;
    return generate(COMPLETION, { ...own, prompt: text });
  });
}
