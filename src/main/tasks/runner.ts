import { setMaxListeners } from 'node:events';
import { z } from 'zod';
import { parseOrThrow, StagecoachError } from '../../shared/errors.ts';
import type { TaskName, TaskResults } from '../../shared/tasks.ts';
import { ignore, onAbort } from '../../shared/waiting.ts';
import { runGraph } from '../engine/run-graph.ts';
import { isGraph, type Manifest, type Model } from '../models/manifest.ts';
import type { Library } from '../network/library.ts';
import type { Routes, UseOptions } from '../placement/routes.ts';
import type { Task, TaskJob, TaskTools } from './task.ts';
import { taskOf, tasksOf } from './tasks.ts';

export const MAX_INPUTS = 2048;

/** A model with its task. */
export interface Found<Kind extends Manifest = Manifest> {
  readonly model: Model<Kind>;
  readonly task: Task;
}

export interface TaskRequest {
  readonly inputs: readonly unknown[];
  readonly parameters?: Readonly<Record<string, unknown>>;
}

/** Runs any task of the registry. The window, the command line, every dialect and batches come here. */
export class TaskRunner {
  constructor(
    private readonly library: Library,
    private readonly routes: Routes,
    private readonly tools: TaskTools,
  ) {}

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
    const { inputs, parameters } = parseOrThrow(
      z.object({ inputs: z.array(task.input).min(1).max(MAX_INPUTS), parameters: task.parameters }),
      { inputs: request.inputs, parameters: withoutNulls(request.parameters ?? {}) },
      {
        code: 'invalid_request',
        subject: `The request for ${task.name}`,
        remedy: 'docs/tasks.md lists its inputs and parameters.',
      },
    );
    const notes = new Set<string>();
    const results = await this.withJob(model, options, (job) =>
      task.run({ ...job, note: (text) => notes.add(text) }, inputs, parameters),
    );
    return { task: task.name, model: model.name, results, notes: [...notes] } as TaskResults;
  }

  /** For a dialect that needs more of a task than Hugging Face's reply has, such as counts of tokens. */
  async withJob<Kind extends Manifest, Value>(
    model: Model<Kind>,
    options: UseOptions,
    work: (job: TaskJob<Kind>) => Promise<Value>,
  ): Promise<Value> {
    const ending = new AbortController();
    const { signal } = ending;
    setMaxListeners(0, signal);
    const stopListening = onAbort(options.signal, () => ending.abort(options.signal.reason));
    const use: TaskJob['use'] = (onRoute) => this.routes.use(model, { ...options, signal }, onRoute);
    const run: TaskJob['run'] = (inputs) => {
      const { manifest } = model;
      if (!isGraph(manifest)) throw new RangeError('Only a graph runs on tensors');
      return use((route) => runGraph(route, manifest, inputs, signal));
    };
    const { onProgress = ignore } = options;
    try {
      return await work({ ...this.tools, model, signal, onProgress, use, run, note: ignore });
    } finally {
      stopListening();
      ending.abort();
    }
  }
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
