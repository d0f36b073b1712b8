// Imports a LoRA adapter for a model that is in the store.
import { StagecoachError } from '../../../../shared/errors.ts';
import { greatest, least, uniqueBy } from '../../../../shared/lists.ts';
import type { ImportChoice } from '../../../../shared/model-sources.ts';
import { ignore } from '../../../../shared/waiting.ts';
import { Blobs } from '../../blobs.ts';
import { MANIFEST_VERSION } from '../../manifest.ts';
import type { GgufHeader } from '../gguf/header.ts';
import type { ImportRequest, Job, NamedManifest, StoredModel } from '../job.ts';
import { nameOfLocation } from '../naming.ts';
import { readBase, type Base } from './base.ts';
import { readGgufLora } from './gguf.ts';
import { Refusals, type Lora } from './lora.ts';
import { readPeft } from './peft.ts';
import { storeText } from './text.ts';
import { placeOn, storeUpdates, type Placed } from './updates.ts';

const HUB_ID = /^\w[\w.-]*\/\w[\w.-]*$/;
/** What a name says of how a model's weights are stored. An adapter suits all such variants. */
const FORMAT =
  /([-._: ](gguf|ud|i?q\d\w*|b?fp?(8|16|32)|int[48]|float32|mxfp4|(unsloth-)?bnb-[48]bit))+$/;

/** `header` is that of a GGUF adapter. */
export async function importAdapter(
  job: Job,
  { file, header }: { file: string; header?: GgufHeader },
  request: ImportRequest,
): Promise<NamedManifest> {
  const lora = await (header ? readGgufLora(job.files, header) : readPeft(job.files, file));
  const store = new Blobs(request.storeFolder);
  const base = await readBase(store, request.base ?? (await namedBase(store, file, lora, request)));
  const placed = placeOn(base, lora);
  // A GGUF file holds all of its adapter. What lies beside it may belong to anything.
  const text = header ? { end_tokens: [], notes: [] } : await storeText(job, file, base, store);
  const blocks = await storeUpdates(job, base, placed);
  const notes = [describe(lora, placed, base), ...lora.notes, ...text.notes];
  const origin = originOf(lora);
  const doubt = `"${base.name}" has the right shapes, but the adapter says that it was trained on ${origin ?? ''}. On another model it may answer poorly.`;
  return {
    manifest: { kind: 'adapter', version: MANIFEST_VERSION, base: base.id, blocks, ...text, notes },
    notes: origin === undefined || isCalled(base, origin) ? [] : [doubt],
    baseName: base.name,
  };
}

/** Only its last part, since a path tells of the trainer's PC, and the manifest may be shared. */
function originOf({ trainedOn }: Lora): string | undefined {
  return trainedOn === undefined ? undefined : nameOfLocation(trainedOn);
}

function describe(lora: Lora, placed: readonly Placed[], { manifest }: Base): string {
  const ranks = lora.modules.map(({ down }) => down.shape[0] ?? 0);
  const range = [...new Set([least(ranks), greatest(ranks)])].join(' to ');
  const kinds = new Set(placed.map(({ matrix }) => matrix.name.split('.').at(-2)));
  const layers = new Set(placed.map(({ matrix }) => matrix.block).filter(Boolean)).size;
  const origin = originOf(lora);
  return (
    `A LoRA adapter of rank ${range}${origin === undefined ? '' : `, trained on ${origin}`}. ` +
    `It changes ${[...kinds].join(', ')} in ${layers} of ${manifest.blocks.length - 2} layers.`
  );
}

function isCalled({ name, aliases }: StoredModel, origin: string): boolean {
  const bare = (text: string): string =>
    text.toLowerCase().replace(FORMAT, '').replaceAll(' ', '-');
  return [name, ...aliases].some((own) => bare(own) === bare(origin));
}

/** The stored model that the adapter's config names. If that isn't clear, the owner is asked. */
async function namedBase(
  store: Blobs,
  file: string,
  lora: Lora,
  { models = [], pick }: ImportRequest,
): Promise<StoredModel> {
  const { trainedOn } = lora;
  const origin = originOf(lora);
  const called = models.filter((model) => origin !== undefined && isCalled(model, origin));
  const named = uniqueBy(called, ({ id }) => id);
  const exact = called.find(({ name }) => name === trainedOn || name === origin);
  const only = exact ?? (named.length === 1 ? named[0] : undefined);
  if (only) return only;

  const fitting: StoredModel[] = [];
  for (const model of named.length > 0 ? named : uniqueBy(models, ({ id }) => id)) {
    const placed = await readBase(store, model)
      .then((base) => placeOn(base, lora))
      .catch(ignore);
    if (placed) fitting.push(model);
  }
  const choices: ImportChoice[] = fitting.map(({ name }) => ({
    pick,
    base: name,
    label: `Run it on ${name}`,
  }));
  const isOnHub = named.length === 0 && trainedOn !== undefined && HUB_ID.test(trainedOn);
  if (isOnHub)
    choices.unshift({
      pick,
      first: { source: trainedOn },
      label: `Download ${trainedOn}, and run it on that`,
    });
  const { subject } = new Refusals(file, trainedOn);
  const state =
    named.length > 0
      ? `${named.length} models here have that name`
      : origin === undefined
        ? 'it does not name its base'
        : 'no model here has that name';
  const remedy = isOnHub
    ? `Add its base first, with "stagecoach add ${trainedOn}", or name a model with --base.`
    : `Name its base with --base${fitting.length > 0 ? '' : ', once you have added that'}.`;
  const message = `${subject}, and ${state}.`;
  if (choices.length === 0) throw new StagecoachError('model_not_found', message, remedy, 'base');
  throw new StagecoachError('choice_needed', message, remedy, 'base', { choices });
}
