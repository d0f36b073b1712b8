// Runs the stages of a stage graph that take each item that another has found: a box of a picture, or
// an entity of a text.
import { StagecoachError } from '../../shared/errors.ts';
import { at } from '../../shared/lists.ts';
import type { Box, Detection, Entity, TaskInput } from '../../shared/tasks.ts';
import { mapAhead } from '../../shared/waiting.ts';
import type { Manifest } from '../models/manifest.ts';
import { canTake, fieldOf, withoutPlace, type ForEach } from '../models/tasks/for-each.ts';
import type { PictureSource } from './media/pictures/decode.ts';
import type { Task, TaskJob } from './task.ts';
import { taskOf } from './tasks.ts';

type StageGraph = Extract<Manifest, { kind: 'stage_graph' }>;
type Item = Detection | Entity;

/** Of one input, over all stages. Each level of stages multiplies their number. */
const MAX_RUNS = 1000;
/** While one input's items run, the stage before them works on the next input. */
const INPUTS_AT_ONCE = 2;

function labelOf(item: Item): string {
  if ('label' in item) return item.label;
  return withoutPlace('entity' in item ? item.entity : item.entity_group);
}

/** Moves the boxes that were found in a crop, at any depth, to where they lie in the picture around it. */
function shift(found: unknown, left: number, top: number): void {
  if (!Array.isArray(found)) return;
  for (const item of found as { box?: Box }[]) {
    if (!item.box) continue;
    const { xmin, ymin, xmax, ymax } = item.box;
    item.box = { xmin: xmin + left, ymin: ymin + top, xmax: xmax + left, ymax: ymax + top };
    for (const field of Object.values(item)) shift(field, left, top);
  }
}

/** One input's way through the stages with `for_each`. */
class ItemRuns {
  private runs = 0;

  constructor(
    private readonly job: TaskJob,
    private readonly manifest: StageGraph,
  ) {}

  /** Adds to the items that a task has found in `input`. Without a `finder`, that was the whole graph's task. */
  async follow(task: string, input: unknown, items: Item[], finder?: number): Promise<void> {
    const { stages } = this.manifest;
    const followers = stages.map(async ({ for_each: each }, index) => {
      const source = stages.slice(0, index).findIndex(({ name }) => name === each?.of);
      const follows = finder === undefined ? !stages[source]?.for_each : source === finder;
      if (!each || !follows || !canTake(task, each)) return;
      const only = each.only?.map(withoutPlace);
      const chosen = items.filter((item) => only?.includes(withoutPlace(labelOf(item))) ?? true);
      if (chosen.length === 0) return;
      this.count(chosen.length);
      if (typeof input === 'string') await this.onEntities(index, each, input, chosen as Entity[]);
      else await this.onBoxes(index, each, input as PictureSource, chosen as Detection[]);
    });
    await Promise.all(followers);
  }

  private count(runs: number): void {
    this.runs += runs;
    if (this.runs <= MAX_RUNS) return;
    const message = `The input has over ${MAX_RUNS} items for later stages to run on.`;
    throw new StagecoachError('invalid_request', message, 'Raise "threshold", or send less.');
  }

  private async onEntities(
    index: number,
    each: ForEach,
    text: string,
    items: Entity[],
  ): Promise<void> {
    const characters = Array.from(text);
    const spans = items.map(({ start, end }) => characters.slice(start, end).join(''));
    const results = await this.run(index, each, spans);
    items.forEach((item, place) => Object.assign(item, { [fieldOf(each)]: results[place] }));
  }

  private async onBoxes(
    index: number,
    each: ForEach,
    source: PictureSource,
    items: Detection[],
  ): Promise<void> {
    const { media, signal } = this.job;
    for (let done = 0; done < items.length;) {
      const boxes = items.slice(done).map(({ box }) => box);
      const crops = await media.run('cropPicture', { source, boxes }, signal);
      const results = await this.run(index, each, crops);
      for (const [place, crop] of crops.entries()) {
        await this.follow(each.task.name, crop, results[place] as Item[], index);
        shift(results[place], crop.left, crop.top);
        Object.assign(at(items, done++), { [fieldOf(each)]: results[place] });
      }
    }
  }

  /** To its task, the stage looks like a model of its own. */
  private run(index: number, each: ForEach, inputs: readonly unknown[]): Promise<unknown[]> {
    const { job } = this;
    const ports = at(this.manifest.blocks, index);
    const manifest = {
      ...this.manifest,
      inputs: ports.inputs,
      outputs: ports.outputs,
      task: each.task,
    };
    const run: TaskJob['run'] = (tensors) =>
      job.use((route) => route.run(at(route.stages, index), tensors, job.signal));
    const task = taskOf(manifest) as Task;
    const { top_k, threshold } = each;
    const parameters = task.parameters.parse({
      ...(top_k !== undefined && { top_k }),
      ...(threshold !== undefined && { threshold }),
    });
    const own = { ...job, model: { ...job.model, manifest }, run };
    return task.run(own, inputs as TaskInput[], parameters);
  }
}

/** Does a model's task, and then runs its stages with `for_each`, if it has any. */
export async function runWholeJob(
  task: Task,
  job: TaskJob,
  inputs: readonly TaskInput[],
  parameters: unknown,
): ReturnType<Task['run']> {
  const { manifest } = job.model;
  if (manifest.kind !== 'stage_graph' || !manifest.stages.some((stage) => stage.for_each))
    return task.run(job, inputs, parameters);
  return mapAhead(inputs, INPUTS_AT_ONCE, async (input) => {
    const items = at(await task.run(job, [input], parameters), 0);
    await new ItemRuns(job, manifest).follow(task.name, input, items as Item[]);
    return items;
  });
}
