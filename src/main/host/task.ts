// The owner's commands on tasks: doing a model's task, and saying what a graph's task is.
import fs from 'node:fs';
import path from 'node:path';
import { UPLOAD_PREFIX, type Result } from '../../shared/bridge.ts';
import { parseOrThrow, StagecoachError } from '../../shared/errors.ts';
import { formatSize, MIB } from '../../shared/sizes.ts';
import { taskSettingsSchema } from '../../shared/task-settings.ts';
import { readText } from '../home/text-files.ts';
import { Upload } from '../models/sources/upload.ts';
import type { Found } from '../tasks/runner.ts';
import { mediaFileSchema } from '../tasks/task.ts';
import { taskOf } from '../tasks/tasks.ts';
import { applySharing, summaryOf, withdraw } from './models.ts';
import { withModelAt } from './run.ts';
import type { Handler } from './services.ts';

const MAX_TEXT_FILE_BYTES = 8 * MIB;

function pathOf(input: unknown): string | undefined {
  const hasPath = input instanceof Object && 'path' in input;
  return hasPath && typeof input.path === 'string' ? input.path : undefined;
}

function textIn(file: string, { model, task }: Found): string {
  const name = path.basename(file);
  const refusal = (why: string): StagecoachError =>
    new StagecoachError(
      'invalid_request',
      `"${model.name}" does ${task.name}, which takes text, and "${name}" ${why}.`,
      'Give a text file, or the text itself.',
    );
  if (fs.statSync(file).size > MAX_TEXT_FILE_BYTES)
    throw refusal(`has over ${formatSize(MAX_TEXT_FILE_BYTES)}`);
  const text = readText(file);
  if (text.includes('\0')) throw refusal('is no text');
  return text;
}

/** A task on texts reads the files that it is given. */
function inputsFor(found: Found, given: readonly unknown[]): readonly unknown[] {
  const { model, task } = found;
  if (task.takes !== 'text') {
    if (!given.some((input) => typeof input === 'string')) return given;
    const message = `"${model.name}" does ${task.name}, which takes a ${task.takes} and no text.`;
    throw new StagecoachError('invalid_request', message, 'Give it a file.');
  }
  const inputs = given.map((input) => {
    const file = pathOf(input);
    return file === undefined ? input : textIn(file, found);
  });
  const areTexts = inputs.every((input) => typeof input === 'string');
  return areTexts && task.inputsOf ? task.inputsOf(inputs) : inputs;
}

export const runTask: Handler<'task'> = async (call, request) => {
  const { host, signal, onProgress } = call;
  const uploads: Upload[] = [];
  const run = async (found: Found): Promise<Result<'task'>> => {
    const inputs = request.inputs.map((input) => {
      const file = pathOf(input);
      const upload = file?.startsWith(UPLOAD_PREFIX) && Upload.namedBy(host.home, file);
      if (!upload) return input;
      uploads.push(upload);
      return { path: upload.source() };
    });
    const asked = { inputs: inputsFor(found, inputs), parameters: request.parameters };
    const results = await host.tasks.run(found, asked, { signal, onProgress });
    const route = host.routes.status().find(({ model }) => model === found.model.name);
    return { ...results, stages: route?.stages ?? [] };
  };
  try {
    const { model: name, path: source } = request;
    if (source === undefined || host.store.has(name) || !fs.existsSync(source))
      return await run(await host.tasks.find(name, signal));
    return await withModelAt(call, { source }, (model) => {
      const task = taskOf(model.manifest);
      if (task) return run({ model, task });
      const message = `Nothing in "${name}" says what its task is.`;
      throw new StagecoachError('wrong_model_kind', message, 'Add it with --task.', 'model');
    });
  } finally {
    await Promise.all(uploads.map((upload) => upload.delete()));
  }
};

export const previewPicture: Handler<'picture_preview'> = async ({ host, signal }, { file }) => {
  const source = pathOf(file);
  const upload = source === undefined ? undefined : Upload.namedBy(host.home, source);
  try {
    const picture = upload
      ? { path: upload.source() }
      : parseOrThrow(mediaFileSchema, file, {
          code: 'invalid_request',
          subject: 'The picture',
          remedy: 'Give its bytes or its path.',
        });
    return await host.media.run('previewPicture', { file: picture }, signal);
  } finally {
    await upload?.delete();
  }
};

export const setTask: Handler<'set_task'> = async (call, { model, task, files = '' }) => {
  const { host } = call;
  const { store } = host;
  const old = store.entry(model);
  if (old.borrowed) {
    const message = `"${old.name}" is a peer's model, and only its owner can say its task.`;
    throw new StagecoachError('invalid_request', message, 'Add your own copy of it.', 'model');
  }
  const upload = Upload.namedBy(host.home, files);
  const withdrawn = taskSettingsSchema
    .keyof()
    .options.filter((key) => old.task_settings?.[key] !== undefined && task?.[key] === undefined);
  const source = upload?.source() ?? files;
  const wanted = { source, restates: old.id, task: task ?? undefined, withdrawn };
  const unpin = await store.pin(store.filesOf(old.id).map(({ hash }) => hash));
  try {
    const entry = await host.importer.add(wanted, call, ({ id }) => {
      // Looked up again, since it may have been replaced or made private meanwhile.
      const present = store.entry(old.name);
      if (present.id !== old.id) {
        const message = `"${old.name}" was changed meanwhile.`;
        throw new StagecoachError('invalid_request', message, 'Try again.', 'model');
      }
      store.put({
        ...present,
        id,
        task_settings: task ? { ...task, labels: undefined } : undefined,
      });
      return store.entry(old.name);
    });
    if (entry.id !== old.id) {
      await withdraw(host, old.id);
      await applySharing(host, entry.id);
    }
    return await summaryOf(host, entry);
  } finally {
    unpin();
    await upload?.delete();
    await host.sweep();
  }
};
