// A LoRA adapter as its files have it, whatever their format.
import { StagecoachError } from '../../../../shared/errors.ts';
import type { SourceTensor } from '../../weights/source-tensor.ts';
import type { Base } from './base.ts';

/** What an adapter adds to one module's matrix: `scale * up * down`. */
export interface Module {
  /** As its file calls it. */
  readonly name: string;
  /** `[rank, columns]` and `[rows, rank]`. PEFT calls them A and B. */
  readonly down: SourceTensor;
  readonly up: SourceTensor;
  readonly scale: number;
}

/** One of the base's matrices that a module covers. Without orders, those follow each other in it. */
export interface Target {
  readonly name: string;
  /** For each of the matrix's rows or columns, in transformers' order, its place in the module. */
  readonly rows?: readonly number[];
  readonly columns?: readonly number[];
}

export interface Lora {
  /** What it says that it was trained on: a hub id, a path or a name. */
  readonly trainedOn: string | undefined;
  readonly modules: readonly Module[];
  /** Whether its config says that it changes every layer. */
  readonly isOfAllLayers: boolean;
  readonly notes: readonly string[];
  readonly targetsOf: (module: Module, base: Base) => readonly Target[];
}

const MERGE = "Merge it into its base, as PEFT's merge_and_unload does, and add the result.";

/** Words the refusals of one adapter. */
export class Refusals {
  readonly subject: string;

  constructor(file: string, trainedOn: string | undefined) {
    const whose = trainedOn === undefined ? '' : ` for ${trainedOn}`;
    this.subject = `"${file}" is an adapter${whose}`;
  }

  unserved(what: string, remedy = MERGE): StagecoachError {
    const message = `${this.subject}, and Stagecoach doesn't run ${what}.`;
    return new StagecoachError('weight_format_unsupported', message, remedy);
  }

  damaged(why: string): StagecoachError {
    const message = `${this.subject}, but ${why}.`;
    return new StagecoachError('file_damaged', message, 'Download or save it again.');
  }

  /** Puts each module's two tensors together. */
  pair(
    halves: readonly { module: string; isUp: boolean; tensor: SourceTensor }[],
    scaleOf: (module: string, rank: number) => number,
  ): Module[] {
    if (halves.length === 0) throw this.damaged('it changes no matrix of a language model');
    const byModule = new Map<string, (typeof halves)[number][]>();
    for (const half of halves)
      byModule.set(half.module, [...(byModule.get(half.module) ?? []), half]);
    return [...byModule].map(([name, own]) => {
      const [down, up] = [false, true].map((side) => own.find(({ isUp }) => isUp === side)?.tensor);
      if (!down || !up || own.length > 2)
        throw this.damaged(`"${name}" does not have exactly one A and one B`);
      const [rank = 0] = down.shape;
      if (down.shape.length !== 2 || up.shape.length !== 2)
        throw this.unserved(`adapters on "${name}", which is no plain matrix`);
      if (up.shape[1] !== rank) throw this.damaged(`A and B of "${name}" differ in their rank`);
      return { name, down, up, scale: scaleOf(name, rank) };
    });
  }
}

export function anotherBase({ name }: Base, why: string): StagecoachError {
  return new StagecoachError(
    'architecture_unsupported',
    `The adapter is for another base than "${name}": ${why}.`,
    'Add the model that it was trained on, and name that one with --base.',
    'base',
  );
}
