// OpenAI's /v1/batches, for every POST route of this server that takes JSON.
import { createHash } from 'node:crypto';
import fs from 'node:fs';
import path from 'node:path';
import type { FastifyInstance } from 'fastify';
import { z } from 'zod';
import { StagecoachError } from '../../../shared/errors.ts';
import { KIB } from '../../../shared/sizes.ts';
import { Changes, ignore } from '../../../shared/waiting.ts';
import type { Batch } from '../../batches/batch.ts';
import type { Host } from '../../host.ts';
import { invalid, parseRequest, takeBytes } from '../bodies.ts';
import { documented, type OpenApi } from '../openapi.ts';
import { linesFor, requestsIn, requestsWork } from './batch-work.ts';
import { FILE_LIMITS, FileStore, nowSeconds } from './file-store.ts';
import { clientOf, lifetimeSchema, pageOf, pageSchemaOf } from './files.ts';

const LIMITS = { requests: 50_000, running: 2, unfinished: 100, kept: 1_000 };
const SWEEP_INTERVAL_MS = 3_600_000;
const INPUT = path.join('inputs', 'requests.jsonl');

const metadataSchema = z
  .record(z.string().max(64), z.string().max(512))
  .refine((pairs) => Object.keys(pairs).length <= 16, 'it may have 16 keys');

const createSchema = z.object({
  input_file_id: z.string(),
  endpoint: z.string().max(4096),
  completion_window: z.literal('24h').default('24h'),
  metadata: metadataSchema.nullish(),
  output_expires_after: lifetimeSchema.nullish(),
  share: z.boolean().nullish().describe('False keeps the batch on this PC'),
});

/** What a batch's record has of the API. */
const storedSchema = z.looseObject({
  client: z.string().optional(),
  input_file_id: z.string(),
  metadata: metadataSchema.nullable(),
  output_seconds: z.int().optional(),
  output_file_id: z.string().optional(),
  error_file_id: z.string().optional(),
});

const time = z.int().nullable();
const batchSchema = z.object({
  id: z.string(),
  object: z.literal('batch'),
  endpoint: z.string(),
  input_file_id: z.string(),
  completion_window: z.literal('24h'),
  status: z.enum(['in_progress', 'completed', 'failed', 'cancelled']),
  errors: z
    .object({
      object: z.literal('list'),
      data: z.array(z.object({ code: z.string(), message: z.string() })),
    })
    .nullable(),
  output_file_id: z.string().nullable(),
  error_file_id: z.string().nullable(),
  ...{ created_at: z.int(), in_progress_at: time, expires_at: time },
  ...{ completed_at: time, failed_at: time, cancelled_at: time },
  request_counts: z.object({ total: z.int(), completed: z.int(), failed: z.int() }),
  metadata: metadataSchema.nullable(),
  shared: z.boolean().describe("Whether peers may help, and so see the batch's inputs"),
  seconds_left: time,
});

const querySchema = z.object({
  after: z.string().optional(),
  limit: z.coerce.number().int().min(1).max(100).default(20),
});

const STATUSES = {
  running: 'in_progress',
  done: 'completed',
  failed: 'failed',
  stopped: 'cancelled',
} as const;

const secondsOf = (text: string): number => Math.floor(Date.parse(text) / 1000);

function describe(batch: Batch): z.infer<typeof batchSchema> {
  const { id, task, total, done, failed, error, shared, seconds_left } = batch.summary();
  const { created_at: created, ended_at: ended, api, state } = batch.record;
  const stored = storedSchema.parse(api);
  const status = STATUSES[batch.isRunning ? 'running' : state];
  const timeOf = (end: typeof status): number | null =>
    status === end && ended !== undefined ? secondsOf(ended) : null;
  const reason = error && { code: error.code, message: StagecoachError.fromBody(error).describe() };
  return {
    ...{ id, object: 'batch', endpoint: task, completion_window: '24h', status },
    input_file_id: stored.input_file_id,
    errors: reason && { object: 'list', data: [reason] },
    output_file_id: stored.output_file_id ?? null,
    error_file_id: stored.error_file_id ?? null,
    created_at: secondsOf(created),
    in_progress_at: secondsOf(created),
    // A PC sleeps, and its batches go on when it wakes.
    expires_at: null,
    completed_at: timeOf('completed'),
    failed_at: timeOf('failed'),
    cancelled_at: timeOf('cancelled'),
    request_counts: { total: total ?? 0, completed: done - failed, failed },
    ...{ metadata: stored.metadata, shared, seconds_left },
  };
}

/** The batches of the API, which run for as long as their server does. Clients never see the owner's. */
export class ApiBatches {
  readonly files: FileStore;
  /** Those that run, and then those that wait. */
  private readonly line: Batch[] = [];
  private readonly departures = new Changes();
  private timer: NodeJS.Timeout | undefined;

  constructor(
    private readonly app: FastifyInstance,
    private readonly host: Host,
    private readonly openApi: OpenApi,
  ) {
    this.files = new FileStore(host.home);
  }

  /** Goes on with those that ran when the last server ended. */
  open(): void {
    for (const batch of this.list().reverse()) {
      try {
        if (batch.record.state === 'running' && !batch.isRunning) this.run(batch);
      } catch {
        // Its record can't be written. The next start tries again.
      }
    }
    const sweep = (): void => void this.sweep().catch(ignore);
    this.timer = setInterval(sweep, SWEEP_INTERVAL_MS).unref();
    sweep();
  }

  async close(): Promise<void> {
    clearInterval(this.timer);
    await Promise.all(this.list().map((batch) => batch.stop(false)));
  }

  addRoutes(app: FastifyInstance): void {
    type ById = { Params: { id: string } };
    const reply = batchSchema;
    const creating = documented('Starts a batch of requests', { body: createSchema, reply });
    app.post('/v1/batches', creating, async (request) =>
      describe(await this.create(parseRequest(createSchema, request.body), clientOf(request))),
    );
    const listing = documented('The batches', { query: querySchema, reply: pageSchemaOf(reply) });
    app.get('/v1/batches', listing, (request) => {
      const own = this.list().filter(({ record }) => record.api?.client === clientOf(request));
      return pageOf(own.map(describe), parseRequest(querySchema, request.query, 'The query'));
    });
    app.get<ById>('/v1/batches/:id', documented('One batch', { reply }), ({ params }) =>
      describe(this.get(params.id)),
    );
    void app.register((scope, _options, done) => {
      // Clients send no body, and some call that JSON.
      takeBytes(scope, KIB);
      const cancelling = documented('Stops a batch, and keeps its results so far', { reply });
      scope.post<ById>('/v1/batches/:id/cancel', cancelling, async ({ params }) => {
        const batch = this.get(params.id);
        await batch.stop(true);
        return describe(batch);
      });
      done();
    });
  }

  private list(): Batch[] {
    return this.host.batches
      .list()
      .filter(({ record }) => storedSchema.safeParse(record.api).success);
  }

  private get(id: string): Batch {
    const batch = this.list().find(({ record }) => record.id === id);
    if (batch) return batch;
    const message = `There is no batch "${id.slice(0, 100)}".`;
    throw new StagecoachError('not_found', message, 'It may have expired.');
  }

  private async create(request: z.infer<typeof createSchema>, client: string): Promise<Batch> {
    const { files, host } = this;
    const { endpoint, input_file_id, metadata = null, output_expires_after: lifetime } = request;
    if (!this.openApi.takesJson(endpoint) || endpoint.startsWith('/v1/batches')) {
      const remedy = 'Name a POST route that takes JSON, such as /v1/chat/completions.';
      throw invalid(`"${endpoint.slice(0, 200)}" can't be used in a batch.`, remedy, 'endpoint');
    }
    const { id, filename, purpose } = files.get(input_file_id, 'input_file_id');
    if (purpose !== 'batch')
      throw invalid("That file is a batch's output.", undefined, 'input_file_id');
    const { total, named } = await surveyOf(files.pathOf(id));
    const model = /^\/v1\/tasks\/(.+)/.exec(endpoint)?.[1] ?? named;
    files.checkRoom();
    if (this.list().filter(({ isRunning }) => isRunning).length >= LIMITS.unfinished) {
      const message = `${LIMITS.unfinished} batches have not ended yet.`;
      throw new StagecoachError('too_many_requests', message, 'Wait for some, or cancel them.');
    }
    const isPrivate = host.store.has(model) && host.store.isPrivate(host.store.entry(model).id);
    const shared = request.share !== false && !isPrivate && host.batches.mayShare;
    const batch = host.batches.draft({
      ...{ title: filename, model, model_id: '', task: endpoint, parameters: {} },
      ...{ inputs: [INPUT], output: null, shared },
      api: { client, input_file_id, metadata, output_seconds: lifetime?.seconds },
    });
    // The client may delete its file at once.
    const own = path.join(batch.folder, INPUT);
    await fs.promises.mkdir(path.dirname(own), { recursive: true, mode: 0o700 });
    await fs.promises
      .link(files.pathOf(id), own)
      .catch(() => fs.promises.copyFile(files.pathOf(id), own));
    if (shared) host.batches.noteSharedByApi();
    batch.record.total = total;
    this.run(batch);
    await this.sweep();
    return batch;
  }

  private run(batch: Batch): void {
    const { app, host, line, departures } = this;
    const work = requestsWork({
      app,
      apiKey: () => host.settings.current.api_key,
      id: batch.record.id,
      file: path.join(batch.folder, INPUT),
      endpoint: batch.record.task,
      // The results become files, which are copies of them.
      checkRoom: () =>
        this.files.checkRoom(fs.statSync(batch.outputFile, { throwIfNoEntry: false })?.size),
    });
    const finish = (results: string): Promise<void> => this.publish(batch, results);
    host.batches.add(batch, async (signal) => {
      line.push(batch);
      // Once it is stopped, its pass ends at once, and what it has is published.
      await departures
        .until(() => line.indexOf(batch) < LIMITS.running, Infinity, signal)
        .catch(ignore);
      return { work: { ...work, finish } };
    });
    void batch.ended.then(() => {
      line.splice(line.indexOf(batch), 1);
      departures.notify();
    });
  }

  /** The ids follow from the batch's, so a host that is killed here makes the same files again. */
  private async publish(batch: Batch, results: string): Promise<void> {
    const { files } = this;
    const { id: batchId, api } = batch.record;
    const stored = storedSchema.parse(api);
    for (const kind of fs.existsSync(results) ? (['output', 'error'] as const) : []) {
      const id = `file-${createHash('sha256')
        .update(batchId + kind)
        .digest('hex')
        .slice(0, 24)}`;
      const received = await files.receive(linesFor(kind, results), 0, id);
      if (received.bytes === 0) files.delete(id);
      else {
        const filename = `${batchId}_${kind}.jsonl`;
        const { client, output_seconds: seconds } = stored;
        files.add(received, { filename, purpose: 'batch_output', client }, seconds);
        stored[`${kind}_file_id`] = id;
      }
    }
    batch.record.api = stored;
  }

  /**
   * A batch goes when its files have expired, and its own copy of the results as soon as one of them is
   * deleted. Listing the files deletes those that have expired.
   */
  async sweep(): Promise<void> {
    const present = new Set(this.files.list().map(({ id }) => id));
    const ended = this.list().filter(({ record }) => record.ended_at !== undefined);
    for (const [index, batch] of ended.entries()) {
      const { ended_at: end = '', api } = batch.record;
      const stored = storedSchema.parse(api);
      const seconds = stored.output_seconds ?? FILE_LIMITS.seconds;
      if (index >= LIMITS.kept || secondsOf(end) + seconds <= nowSeconds())
        await this.host.batches.delete(batch);
      else if ([stored.output_file_id, stored.error_file_id].some((id) => id && !present.has(id)))
        await fs.promises.rm(batch.outputFile, { force: true });
    }
  }
}

/** Counts a file's requests, and finds the model that the first names. */
async function surveyOf(file: string): Promise<{ total: number; named: string }> {
  const naming = z.object({ body: z.object({ model: z.string().max(200) }) });
  let [total, named] = [0, ''];
  for await (const { content } of requestsIn(file)) {
    if (++total > LIMITS.requests)
      throw invalid(
        `The file has more than ${LIMITS.requests} requests.`,
        'Split it.',
        'input_file_id',
      );
    if (content.kind === 'line') named ||= naming.safeParse(content.value).data?.body.model ?? '';
  }
  if (total === 0) throw invalid('The file has no requests.', undefined, 'input_file_id');
  return { total, named };
}
