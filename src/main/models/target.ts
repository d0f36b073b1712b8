import { StagecoachError } from '../../shared/errors.ts';
import { at } from '../../shared/lists.ts';
import type { TensorInfo } from '../../shared/tensor.ts';
import { isGraph, type GraphManifest, type Model } from './manifest.ts';
import type { Store } from './store.ts';

/** What tensors can be run through: a whole graph, or one stage of a stage graph. */
export interface Target {
  readonly model: Model<GraphManifest>;
  /** The index of the one stage. */
  readonly stage?: number;
  readonly inputs: readonly TensorInfo[];
  readonly outputs: readonly TensorInfo[];
}

export function wholeOf(model: Model): Target {
  const { manifest } = model;
  if (isGraph(manifest))
    return { model: { ...model, manifest }, inputs: manifest.inputs, outputs: manifest.outputs };
  throw new StagecoachError(
    'wrong_model_kind',
    `"${model.name}" is a language model.`,
    'Use "stagecoach chat" or "stagecoach complete", or /v1/completions.',
  );
}

/** The model that `MODEL.STAGE` names a stage of. A model's name may hold dots; a stage's can't. */
function ownerOf(store: Store, name: string): string | undefined {
  const owner = name.slice(0, Math.max(name.lastIndexOf('.'), 0));
  return !store.has(name) && store.has(owner) ? owner : undefined;
}

export async function namesTarget(store: Store, name: string): Promise<boolean> {
  const owner = ownerOf(store, name);
  const manifest = owner === undefined ? undefined : (await store.model(owner)).manifest;
  return (
    store.has(name) ||
    (manifest?.kind === 'stage_graph' &&
      manifest.stages.some((stage) => name.endsWith(`.${stage.name}`)))
  );
}

/** Reads `MODEL` or `MODEL.STAGE`. */
export async function targetNamed(store: Store, name: string): Promise<Target> {
  const owner = ownerOf(store, name);
  const whole = wholeOf(await store.model(owner ?? name));
  if (owner === undefined) return whole;
  const { manifest } = whole.model;
  const names =
    manifest.kind === 'stage_graph' ? manifest.stages.map((stage) => `${owner}.${stage.name}`) : [];
  const stage = names.indexOf(name);
  if (stage < 0) {
    const message = `There is no model or stage "${name}".`;
    throw new StagecoachError(
      'model_not_found',
      message,
      `Use one of: ${[owner, ...names].join(', ')}.`,
      'model',
    );
  }
  const { inputs, outputs } = at(manifest.blocks, stage);
  return { model: whole.model, stage, inputs, outputs };
}
