import { randomBytes } from 'node:crypto';
import fs from 'node:fs';
import path from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import { z } from 'zod';
import { batchIdSchema, PEERS_SEE_INPUTS, type BatchSummary } from '../../shared/batches.ts';
import type { Parameters } from '../../shared/bridge.ts';
import { StagecoachError } from '../../shared/errors.ts';
import { at } from '../../shared/lists.ts';
import { ignore, SerialQueue } from '../../shared/waiting.ts';
import type { Home } from '../home/home.ts';
import { rename } from '../home/rename.ts';
import { Upload } from '../models/sources/upload.ts';
import type { Network } from '../network/network.ts';
import type { SpotChecks } from '../placement/spot-checks.ts';
import { taskOf } from '../tasks/tasks.ts';
import type { Work } from './attempts.ts';
import { Batch, BATCHES_FOLDER, recordSchema, type BatchRecord } from './batch.ts';
import { checkSource, invalidInput, itemsOf } from './items.ts';
import { beingWritten, ofOtherBatch, Output, realPathOf } from './output.ts';
import { checkOrder, taskWork, type TaskWorkParts } from './task-work.ts';

const SHARING_FILE = 'sharing.json';
/** `told` is set once the owner has agreed to share a batch, and `noticed` once a program has shared one. */
const sharingSchema = z.object({ told: z.boolean().optional(), noticed: z.boolean().optional() });
/** Of the finished batches whose results are in a file of the owner's, only the latest stay listed. */
const MOST_FINISHED = 200;

export interface BatchesParts extends TaskWorkParts {
  readonly home: Home;
  readonly network: Network;
  readonly checks: SpotChecks;
}

type NewBatch = Pick<
  BatchRecord,
  'title' | 'model' | 'model_id' | 'task' | 'parameters' | 'inputs' | 'output' | 'shared' | 'api'
>;

/** The host's batches. This starts the owner's; the API starts its own, and lists them here. */
export class Batches {
  private loaded: Map<string, Batch> | undefined;
  /** Starts take turns, so that two for one output find each other. */
  private readonly starts = new SerialQueue();
  private isClosed = false;

  constructor(private readonly parts: BatchesParts) {}

  /** Whether a batch of a shared model would be the first to go to peers. */
  get mustTell(): boolean {
    return this.parts.network.isMember && !this.sharing.told;
  }

  /** Whether a new batch may go to peers. Outside a network, only once the owner has been told. */
  get mayShare(): boolean {
    return this.parts.network.isMember || this.sharing.told === true;
  }

  /** A notice may go unread, so the owner is still asked before their own first batch. */
  noteSharedByApi(): void {
    const { home } = this.parts;
    if (!this.mustTell || this.sharing.noticed) return;
    home.notices.add(
      `A program has started a batch through the API. ${PEERS_SEE_INPUTS} A private model's batches stay on this PC, and so do those that ask for it.`,
    );
    home.writeCache(SHARING_FILE, { noticed: true });
  }

  /** The newest first. */
  list(): Batch[] {
    const createdAt = ({ record }: Batch): string => record.created_at;
    return [...this.all.values()]
      .reverse()
      .sort((a, b) => createdAt(b).localeCompare(createdAt(a)));
  }

  summaries(): BatchSummary[] {
    return this.list().map((batch) => batch.summary());
  }

  get(id: string): Batch {
    const batch = this.all.get(id);
    if (batch) return batch;
    throw new StagecoachError(
      'not_found',
      `There is no batch "${id}".`,
      'It may have been deleted.',
    );
  }

  /** It is neither stored nor listed until it is `add`ed. */
  draft(fields: NewBatch): Batch {
    const id = `batch_${randomBytes(12).toString('hex')}`;
    const counts = { total: null, done: 0, failed: 0, error: null };
    const created_at = new Date().toISOString();
    return this.batchOf({ id, created_at, ...fields, ...counts, state: 'stopped' });
  }

  add(batch: Batch, open: globalThis.Parameters<Batch['start']>[0]): void {
    if (this.isClosed) throw new StagecoachError('cancelled', 'The host is closing.', '');
    batch.start(open);
    this.all.set(batch.record.id, batch);
  }

  start(request: Parameters<'batch_start'>, signal: AbortSignal): Promise<Batch> {
    return this.starts.run(() => this.startNow(request, signal));
  }

  resume(batch: Batch): void {
    if (batch.isRunning || batch.record.state === 'done') return;
    if (batch.record.api)
      throw invalidInput(
        'A batch of the API goes on only by itself.',
        'Have its client create it again.',
      );
    this.add(batch, async (signal) => ({ work: await this.workOf(batch, signal) }));
  }

  /** Goes on with the owner's batches that ran when the last host ended. */
  resumeAll(): void {
    for (const batch of this.list().reverse()) {
      try {
        if (batch.record.state === 'running' && !batch.record.api) this.resume(batch);
      } catch {
        // Its record can't be written. It shows as stopped, and resuming it says why.
      }
    }
  }

  async delete(batch: Batch): Promise<void> {
    this.all.delete(batch.record.id);
    await batch.stop(true);
    await fs.promises.rm(batch.folder, { recursive: true, force: true });
  }

  async close(): Promise<void> {
    this.isClosed = true;
    await Promise.all([...(this.loaded?.values() ?? [])].map((batch) => batch.stop(false)));
  }

  private get sharing(): z.infer<typeof sharingSchema> {
    return this.parts.home.readCache(SHARING_FILE, sharingSchema) ?? {};
  }

  private get all(): Map<string, Batch> {
    if (this.loaded) return this.loaded;
    const { home } = this.parts;
    const folder = home.path(BATCHES_FOLDER);
    const names = fs.statSync(folder, { throwIfNoEntry: false })?.isDirectory()
      ? fs.readdirSync(folder)
      : [];
    this.loaded = new Map();
    for (const id of names.filter((name) => batchIdSchema.safeParse(name).success)) {
      const name = path.join(BATCHES_FOLDER, id, 'batch.json');
      const record = home.readOrSetAside(
        name,
        recordSchema,
        "That batch's results stay where they are.",
      );
      if (record?.id === id) this.loaded.set(id, this.batchOf(record));
      // A host that was killed while it started a batch has left only the uploads.
      else if (record === undefined && !fs.existsSync(path.join(folder, id, 'results.jsonl')))
        fs.promises.rm(path.join(folder, id), { recursive: true, force: true }).catch(ignore);
    }
    return this.loaded;
  }

  private batchOf(record: BatchRecord): Batch {
    return new Batch(record, this.parts.home, this.parts.checks);
  }

  private async startNow(request: Parameters<'batch_start'>, signal: AbortSignal): Promise<Batch> {
    const { home, library } = this.parts;
    const { parameters = {}, share } = request;
    const model = await library.model(request.model, signal);
    const task = await checkOrder(this.parts, model, { task: request.task, parameters }, signal);
    const uploads = request.inputs.map((input) => Upload.namedBy(home, input));
    const inputs = request.inputs.map(
      (input, index) => uploads[index]?.source() ?? absolute(input),
    );
    for (const input of inputs) await checkSource(input);
    const output = request.output === undefined ? null : realPathOf(absolute(request.output));
    if (inputs.some((input) => realPathOf(input) === output))
      throw invalidInput(
        `"${output ?? ''}" is an input, and can't be the output too.`,
        'Name another output.',
      );
    const shared = share !== false && !model.isPrivate && this.mayShare;
    if (shared && this.mustTell && share === undefined)
      throw new StagecoachError(
        'consent_needed',
        PEERS_SEE_INPUTS,
        'Say whether this batch may be shared.',
      );
    if (shared) home.writeCache(SHARING_FILE, { told: true });

    const fields = {
      model: model.name,
      model_id: model.id,
      task,
      parameters,
      inputs,
      output,
      shared,
    };
    const batch = this.draft({ ...fields, title: titleOf(inputs, uploads) });
    const earlier = this.list().find(({ record }) => output !== null && record.output === output);
    const isAlike = (...keys: (keyof typeof fields)[]): boolean =>
      keys.every((key) => isDeepStrictEqual(earlier?.record[key], fields[key]));
    if (earlier?.isRunning && isAlike('model_id', 'parameters', 'inputs')) {
      if (shared || !earlier.record.shared) return earlier;
      await earlier.stop(true);
    }
    if (earlier?.isRunning) throw beingWritten(earlier.outputFile);
    let file: Output | undefined;
    try {
      batch.record.inputs = await this.adopt(batch, inputs, uploads);
      file = await Output.open(batch.outputFile);
      if (earlier && !isAlike('model_id', 'parameters') && (await file.hasResults()))
        throw ofOtherBatch(
          file.file,
          isAlike('model_id')
            ? 'with other parameters'
            : `of another model, "${earlier.record.model}"`,
        );
      batch.record.current_at_ms = earlier?.record.current_at_ms;
      const work = await this.workOf(batch, signal);
      const surveyed = await batch.survey(file, work, signal);
      if (surveyed.survey.total === 0)
        throw invalidInput(
          `There is nothing to do in ${batch.record.title}.`,
          'Give a folder with files, or a list with lines.',
        );
      Object.assign(batch.record, { total: surveyed.survey.total, done: surveyed.survey.kept });
      this.add(batch, () => Promise.resolve({ work, surveyed }));
    } catch (error) {
      await file?.close();
      await fs.promises.rm(batch.folder, { recursive: true, force: true });
      throw error;
    }
    const finished = this.list().filter(
      ({ record }) => record.state === 'done' && record.output !== null,
    );
    for (const old of [...(earlier ? [earlier] : []), ...finished.slice(MOST_FINISHED)])
      await this.delete(old).catch(ignore);
    return batch;
  }

  /** Moves uploads into the batch's folder, where a restart leaves them. Resolves with all inputs' paths. */
  private async adopt(
    batch: Batch,
    inputs: readonly string[],
    uploads: readonly (Upload | undefined)[],
  ): Promise<string[]> {
    const paths = [...inputs];
    for (const [index, upload] of uploads.entries()) {
      if (!upload) continue;
      const source = at(inputs, index);
      const name = source === upload.folder ? '' : path.basename(source);
      paths[index] = path.join('inputs', String(index), name);
      const target = path.join(batch.folder, at(paths, index));
      await fs.promises.mkdir(path.dirname(target), { recursive: true, mode: 0o700 });
      await rename(source, target);
    }
    for (const upload of uploads) await upload?.delete();
    return paths;
  }

  private async workOf({ record, folder, outputFile }: Batch, signal: AbortSignal): Promise<Work> {
    const { library, home } = this.parts;
    const { model: name, model_id: id, parameters } = record;
    if (!library.store.has(id)) {
      const message = `The batch's model "${name}" has been removed or replaced.`;
      throw new StagecoachError('model_not_found', message, 'Add it again to go on.');
    }
    const { manifest } = await library.model(id, signal);
    const output = realPathOf(outputFile);
    const fileFolder = `${output.replace(/\.jsonl$/i, '')}-files`;
    const own = [output, fileFolder, realPathOf(home.folder)];
    const sources = record.inputs.map((input, index) =>
      path.isAbsolute(input)
        ? { path: input }
        : { path: path.join(folder, input), root: path.join(folder, 'inputs', String(index)) },
    );
    return {
      ...taskWork(this.parts, { model: { name, id }, parameters, fileFolder }, taskOf(manifest)),
      items: () => itemsOf(sources, (file) => own.includes(file)),
    };
  }
}

function absolute(file: string): string {
  if (path.isAbsolute(file)) return path.resolve(file);
  throw invalidInput(`"${file}" is not an absolute path.`, 'Give the whole path.');
}

function titleOf(inputs: readonly string[], uploads: readonly (Upload | undefined)[]): string {
  const first = at(inputs, 0);
  if (first === uploads[0]?.folder) return `${fs.readdirSync(first).length} files`;
  const name = path.basename(first) || first;
  return inputs.length > 1 ? `${name} and ${inputs.length - 1} more` : name;
}
