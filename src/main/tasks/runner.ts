import { setMaxListeners } from 'node:events';
import { z } from 'zod';
import { parseOrThrow, StagecoachError } from '../../shared/errors.ts';
import { sum } from '../../shared/lists.ts';
import type { TaskInput, TaskName, TaskResults } from '../../shared/tasks.ts';
import { Changes, ignore, onAbort } from '../../shared/waiting.ts';
import { runGraph } from '../engine/run-graph.ts';
import { isGraph, type Manifest, type Model } from '../models/manifest.ts';
import type { Library } from '../network/library.ts';
import { currentBatch } from '../placement/batch-context.ts';
import type { Routes, UseOptions } from '../placement/routes.ts';
import { runWholeJob } from './for-each.ts';
import { MAX_INPUTS, type Task, type TaskJob, type TaskTools } from './task.ts';
import { taskOf, tasksOf } from './tasks.ts';

/** For each model. Further requests wait, and hold nothing but their inputs as they came. */
const REQUESTS_AT_ONCE = 32;
/** Most of these take milliseconds, and a program that indexes documents sends hundreds at once. */
const MOST_WAITING = 1024;

/** A model with its task. */
export interface Found {
  readonly model: Model;
  readonly task: Task;
}

export interface TaskRequest {
  readonly inputs: readonly unknown[];
  readonly parameters?: Readonly<Record<string, unknown>>;
}

/** Runs any task of the registry. The window, the command line, every dialect and batches come here. */
export class TaskRunner {
  /** By a model's id: the requests that run, and then those that wait. */
  private readonly lines = new Map<string, symbol[]>();
  private readonly departures = new Changes();

  constructor(
    private readonly library: Library,
    private readonly routes: Routes,
    private readonly tools: TaskTools,
  ) {}

  get waiting(): number {
    return sum(
      [...this.lines.values()].map(({ length }) => Math.max(0, length - REQUESTS_AT_ONCE)),
    );
  }

  /** A dialect's route names the task that it is for. It then needs no model's name if only one does that. */
  async find(name: string | undefined, signal: AbortSignal, wanted?: TaskName): Promise<Found> {
    const suits = ({ manifest }: Model): boolean => {
      const task = taskOf(manifest);
      return task !== undefined && task.name === (wanted ?? task.name);
    };
    const suitable = async (): Promise<string[]> =>
      (await this.library.store.models()).filter(suits).map((model) => model.name);
    const [chosen, rival] = name === undefined ? await suitable() : [name];
    const model =
      chosen !== undefined && rival === undefined && (await this.library.model(chosen, signal));
    const task = model && suits(model) && taskOf(model.manifest);
    if (model && task) return { model, task };
    const names = (await suitable()).map((other) => `"${other}"`).join(', ');
    throw new StagecoachError(
      'wrong_model_kind',
      model ? whyNot(model, wanted) : 'The request names no model.',
      names ? `Set "model" to one of: ${names}.` : 'docs/tasks.md names models to add.',
      'model',
    );
  }

  /** Checks a request against the task's schemas, and gives a result for each input. */
  async run(
    { model, task }: Found,
    request: TaskRequest,
    options: UseOptions,
  ): Promise<TaskResults> {
    const { inputs, parameters } = checkRequest(task, request);
    const notes = new Set<string>();
    const results = await this.withJob(model, options, (job) =>
      runWholeJob(task, { ...job, note: (text) => notes.add(text) }, inputs, parameters),
    );
    return { task: task.name, model: model.name, results, notes: [...notes] } as TaskResults;
  }

  /** For a dialect that needs more of one task than Hugging Face's reply has, such as counts of tokens. */
  async withModel<Kind extends Manifest, Value>(
    task: Pick<Task<TaskName, Kind>, 'name' | 'supports'>,
    name: string | undefined,
    options: UseOptions,
    work: (job: TaskJob<Kind>) => Promise<Value>,
  ): Promise<Value> {
    const { model } = await this.find(name, options.signal, task.name);
    return this.withJob(model as Model<Kind>, options, work);
  }

  async withJob<Kind extends Manifest, Value>(
    model: Model<Kind>,
    options: UseOptions,
    work: (job: TaskJob<Kind>) => Promise<Value>,
  ): Promise<Value> {
    const ending = new AbortController();
    const { signal } = ending;
    setMaxListeners(0, signal);
    const stopListening = onAbort(options.signal, () => ending.abort(options.signal.reason));
    const use: TaskJob['use'] = (onRoute) =>
      this.routes.use(model, { ...options, signal }, onRoute);
    const run: TaskJob['run'] = (inputs) => {
      const { manifest } = model;
      if (!isGraph(manifest)) throw new RangeError('Only a graph runs on tensors');
      return use((route) => runGraph(route, manifest, inputs, signal));
    };
    const { onProgress = ignore } = options;
    try {
      const job = { ...this.tools, model, signal, onProgress, use, run, note: ignore };
      return await this.inTurn(model, signal, () => work(job));
    } finally {
      stopListening();
      ending.abort();
    }
  }

  private async inTurn<Value>(
    { id, name }: Model,
    signal: AbortSignal,
    work: () => Promise<Value>,
  ): Promise<Value> {
    // A batch limits its requests itself, and must not fill the queue.
    if (currentBatch()) return work();
    const line = this.lines.get(id) ?? [];
    if (line.length >= REQUESTS_AT_ONCE + MOST_WAITING) {
      const message = `"${name}" is busy, and ${MOST_WAITING} requests wait for it.`;
      const remedy = 'Try again shortly, or send several inputs in one request.';
      throw new StagecoachError('too_many_requests', message, remedy);
    }
    const place = Symbol(name);
    line.push(place);
    this.lines.set(id, line);
    try {
      await this.departures.until(() => line.indexOf(place) < REQUESTS_AT_ONCE, Infinity, signal);
      return await work();
    } finally {
      line.splice(line.indexOf(place), 1);
      if (line.length === 0) this.lines.delete(id);
      this.departures.notify();
    }
  }
}

export function checkRequest(
  task: Task,
  request: TaskRequest,
): { inputs: TaskInput[]; parameters: unknown } {
  return parseOrThrow(
    z.object({ inputs: z.array(task.input).min(1).max(MAX_INPUTS), parameters: task.parameters }),
    { inputs: request.inputs, parameters: withoutNulls(request.parameters ?? {}) },
    {
      code: 'invalid_request',
      subject: `The request for ${task.name}`,
      remedy: 'docs/tasks.md lists its inputs and parameters.',
    },
  );
}

/** Clients write null for a parameter that they leave to the default. */
function withoutNulls(parameters: object): object {
  return Object.fromEntries(Object.entries(parameters).filter(([, value]) => value !== null));
}

function whyNot({ name, manifest }: Model, wanted: TaskName | undefined): string {
  const [does] = tasksOf(manifest);
  if (does !== undefined) return `"${name}" does ${does}, not ${wanted ?? 'one of these tasks'}.`;
  const why = manifest.notes.find((note) => /^It (can't do|gives no) /.test(note));
  return `"${name}" ${why?.replace(/^It /, '') ?? 'takes only tensors, since nothing says what its task is.'}`;
}
