import fs from 'node:fs';
import path from 'node:path';
import { z } from 'zod';
import { batchIdSchema, type BatchResults, type BatchSummary } from '../../shared/batches.ts';
import { asStagecoachError, errorBodySchema } from '../../shared/errors.ts';
import { raiseHeapLimit } from '../../shared/heap-limit.ts';
import { MIB } from '../../shared/sizes.ts';
import type { Progress } from '../../shared/status.ts';
import { ignore } from '../../shared/waiting.ts';
import type { Home } from '../home/home.ts';
import type { SpotChecks } from '../placement/spot-checks.ts';
import type { Work } from './attempts.ts';
import { linesIn, Output, parseLine, type Survey } from './output.ts';
import { Pass } from './pass.ts';
import { Tally } from './tally.ts';

export const BATCHES_FOLDER = 'batches';
const PAGE_CHARACTERS = 8 * MIB;

/** Loose, so that what a later version has added outlasts a save by this one. */
export const recordSchema = z.looseObject({
  id: batchIdSchema,
  created_at: z.iso.datetime(),
  ended_at: z.iso.datetime().optional(),
  title: z.string(),
  model: z.string(),
  model_id: z.string(),
  task: z.string(),
  parameters: z.record(z.string(), z.unknown()),
  /** Relative paths are those of uploads, in the batch's own folder. */
  inputs: z.array(z.string()),
  /** Null if the results are in that folder too. */
  output: z.string().nullable(),
  shared: z.boolean(),
  state: z.enum(['running', 'stopped', 'failed', 'done']),
  total: z.int().nullable(),
  done: z.int(),
  failed: z.int(),
  error: errorBodySchema.nullable(),
  /** No result in the output is of a file that had changed before this time. */
  current_at_ms: z.number().optional(),
  /** Only a batch of the API has this. */
  api: z.looseObject({}).optional(),
});
export type BatchRecord = z.infer<typeof recordSchema>;

/** An output that is locked, with what it has of the items. */
export interface Surveyed {
  readonly output: Output;
  readonly survey: Survey;
  readonly sinceMs: number;
  readonly startMs: number;
}

/** One batch: its record, its results, and its run if there is one. */
export class Batch {
  /** What its model's load is doing. */
  loading: Progress | undefined;
  private run: { readonly stopping: AbortController; readonly ended: Promise<void> } | undefined;
  private tally: Tally | undefined;
  private isCancelled = false;
  /** Where the last page ended, so that reading all pages reads the file once. */
  private bookmark: { offset: number; failedOnly: boolean; byte: number } | undefined;

  constructor(
    public record: BatchRecord,
    private readonly home: Home,
    private readonly checks: SpotChecks,
  ) {}

  get folder(): string {
    return this.home.path(BATCHES_FOLDER, this.record.id);
  }

  get outputFile(): string {
    return this.record.output ?? path.join(this.folder, 'results.jsonl');
  }

  get isRunning(): boolean {
    return this.run !== undefined;
  }

  /** Resolves when it is not running. */
  get ended(): Promise<void> {
    return this.run?.ended ?? Promise.resolve();
  }

  summary(): BatchSummary {
    const { record, tally, isRunning } = this;
    const { id, model, task, title, created_at, shared, error, state } = record;
    const { total, done, failed } = isRunning && tally?.total != null ? tally : record;
    const msLeft = isRunning ? (tally?.msLeft ?? Infinity) : Infinity;
    return {
      ...{ id, model, task, title, created_at, shared, error, total, done, failed },
      state: isRunning ? 'running' : state === 'running' ? 'stopped' : state,
      seconds_left: msLeft < Infinity ? Math.ceil(msLeft / 1000) : null,
      shares: (tally?.shares() ?? []).map((share) => (isRunning ? share : { ...share, per_s: 0 })),
      notes: [...(tally?.notes ?? [])],
      output: this.outputFile,
    };
  }

  save(changes: Partial<BatchRecord>): void {
    this.record = { ...this.record, ...changes };
    fs.mkdirSync(this.folder, { recursive: true, mode: 0o700 });
    this.home.write(path.join(BATCHES_FOLDER, this.record.id, 'batch.json'), this.record);
  }

  /** Reads all inputs and the output, and writes nothing. */
  async survey(output: Output, work: Work, signal: AbortSignal): Promise<Surveyed> {
    // File times have fractions of a millisecond.
    const startMs = Date.now() + 1;
    const sinceMs = this.record.current_at_ms ?? (await fs.promises.stat(output.file)).ctimeMs;
    return { output, sinceMs, startMs, survey: await output.survey(work.items(), sinceMs, signal) };
  }

  /** `open` gives the work when it is the batch's turn, with the survey if that has been made. */
  start(open: (signal: AbortSignal) => Promise<{ work: Work; surveyed?: Surveyed }>): void {
    const stopping = new AbortController();
    const tally = new Tally();
    this.save({ state: 'running', error: null, ended_at: undefined });
    Object.assign(this, { tally, isCancelled: false, bookmark: undefined });
    const run = async (): Promise<void> => {
      const { signal } = stopping;
      let [work, end]: [Work | undefined, Partial<BatchRecord>] = [undefined, { state: 'done' }];
      const failed = (error: unknown): typeof end => ({
        state: 'failed',
        error: asStagecoachError(error).toBody(),
      });
      try {
        const opened = await open(signal);
        work = opened.work;
        await this.passes(work, opened.surveyed, tally, signal);
      } catch (error) {
        // A host that closes leaves it running, for the next one.
        end = signal.aborted ? { state: this.isCancelled ? 'stopped' : 'running' } : failed(error);
      }
      if (end.state !== 'running') {
        await work?.finish?.(this.outputFile).catch((error: unknown) => (end = failed(error)));
        end.ended_at = new Date().toISOString();
      }
      this.saveIfPossible(end);
      const needsInputs = end.state === 'running' || (end.state !== 'done' && !this.record.api);
      const uploads = path.join(this.folder, 'inputs');
      if (!needsInputs)
        await fs.promises.rm(uploads, { recursive: true, force: true }).catch(ignore);
      this.run = this.loading = undefined;
    };
    this.run = { stopping, ended: run() };
  }

  /** Unless it is `cancelled`, it goes on at the host's next start. */
  async stop(cancelled: boolean): Promise<void> {
    this.isCancelled ||= cancelled;
    this.run?.stopping.abort();
    await this.ended;
    if (cancelled && this.record.state === 'running') this.saveIfPossible({ state: 'stopped' });
  }

  async page(
    offset: number,
    limit: number,
    failedOnly: boolean,
  ): Promise<BatchResults['batch_items']> {
    const { bookmark, outputFile } = this;
    const isMarked = bookmark?.failedOnly === failedOnly && bookmark.offset <= offset;
    let { offset: index, byte } = isMarked && !this.isRunning ? bookmark : { offset: 0, byte: 0 };
    const items = [];
    let characters = 0;
    for await (const { text, end, isEnded } of fs.existsSync(outputFile)
      ? linesIn(outputFile, byte)
      : []) {
      const isSkipped = !failedOnly && index < offset;
      const item = isEnded && !isSkipped ? parseLine(text) : undefined;
      if (isSkipped || (item && (!failedOnly || 'error' in item))) {
        if (items.length === limit || characters > PAGE_CHARACTERS) {
          if (!this.isRunning) this.bookmark = { offset: index, failedOnly, byte };
          return { items, next: index };
        }
        if (index++ >= offset && item) {
          items.push(item);
          characters += text.length;
        }
      }
      byte = end;
    }
    return { items, next: null };
  }

  private async passes(
    work: Work,
    first: Surveyed | undefined,
    tally: Tally,
    signal: AbortSignal,
  ): Promise<void> {
    const output = first?.output ?? (await Output.open(this.outputFile));
    // Marking the heap after every few photos took a third of the host's time.
    const lowerHeapLimit = raiseHeapLimit();
    try {
      for (let surveyed = first; ; surveyed = undefined) {
        const { survey, sinceMs, startMs } = surveyed ?? (await this.survey(output, work, signal));
        const pass = new Pass({
          ...{ work, tally, signal, output, survey, sinceMs },
          checks: this.checks,
          isShared: this.record.shared,
          onProgress: (progress) => (this.loading = progress),
          onCurrent: () => this.saveIfPossible({ current_at_ms: startMs, total: survey.total }),
        });
        const isDone = await pass.run().finally(() => {
          this.record = { ...this.record, ...pass.written, total: tally.total };
        });
        if (isDone) return;
      }
    } finally {
      lowerHeapLimit();
      await output.close();
    }
  }

  /** The output says what is done, so a record that can't be written loses no result. */
  private saveIfPossible(changes: Partial<BatchRecord>): void {
    try {
      this.save(changes);
    } catch {
      // This host goes on with the record in its memory.
    }
  }
}
