// Reads an adapter that llama.cpp's convert_lora_to_gguf.py has written.
import { z } from 'zod';
import type { TensorRules } from '../../families/gguf.ts';
import { SOURCE_TYPES, tensorInFile, type SourceType } from '../../weights/source-tensor.ts';
import type { GgufHeader } from '../gguf/header.ts';
import { rulesFor } from '../gguf/tensors.ts';
import type { ModelFiles } from '../model-files.ts';
import type { Base } from './base.ts';
import { anotherBase, Refusals, type Lora, type Module, type Target } from './lora.ts';

const HALF = /^(.+)\.lora_([ab])$/;
const KINDS_OF_TENSOR: readonly (readonly [RegExp, string])[] = [
  [/^token_embd\./, 'adapters on embeddings'],
  [/^output\./, 'adapters on the head'],
  [/_exps\./, 'adapters on experts'],
];

const isSourceType = (type: string): type is SourceType => Object.hasOwn(SOURCE_TYPES, type);

export async function readGgufLora(files: ModelFiles, header: GgufHeader): Promise<Lora> {
  const file = header.name;
  const text = (key: string): string | undefined =>
    z.string().min(1).safeParse(header.get(key)).data;
  const address = text('general.base_model.0.repo_url');
  const trainedOn =
    /\/([^/]+\/[^/]+?)\/?$/.exec(address ?? '')?.[1] ?? text('general.base_model.0.name');
  const refusals = new Refusals(file, trainedOn);
  if (text('adapter.type') !== 'lora')
    throw refusals.unserved(
      `other kinds than LoRA ("adapter.type": ${JSON.stringify(text('adapter.type') ?? null)})`,
    );
  if (header.keys.includes('adapter.alora.invocation_tokens'))
    throw refusals.unserved('activated LoRA ("adapter.alora.invocation_tokens")');
  const alpha = z.number().default(0).safeParse(header.get('adapter.lora.alpha')).data;
  if (alpha === undefined) throw refusals.damaged('its "adapter.lora.alpha" is no number');
  const stored = header.tensors.map((tensor) => {
    const { name, type } = tensor;
    const [, module, side] = HALF.exec(name) ?? [];
    const kind = KINDS_OF_TENSOR.find(([names]) => names.test(name))?.[1];
    if (module === undefined || kind !== undefined)
      throw refusals.unserved(`${kind ?? 'adapters that replace weights'} (the tensor "${name}")`);
    if (!isSourceType(type))
      throw refusals.unserved(
        `the type ${type} (the tensor "${name}")`,
        'Convert it with --outtype f16.',
      );
    return { ...tensor, type, module, isUp: side === 'b' };
  });
  const place = await files.open(file);
  const halves = stored.map(({ module, isUp, type, start, ...tensor }) => ({
    ...{ module, isUp },
    tensor: tensorInFile(tensor, place, type, start),
  }));
  const architecture = text('general.architecture') ?? '';
  return {
    trainedOn,
    // As in llama.cpp, an adapter without an alpha is not scaled.
    modules: refusals.pair(halves, (_, rank) => (alpha === 0 ? 1 : alpha / rank)),
    isOfAllLayers: false,
    notes: [],
    targetsOf: (module, base) => targetsOf(module, base, architecture),
  };
}

/** The converter reorders an adapter's rows as it does the base's. The family's rules undo that. */
function targetsOf({ name }: Module, base: Base, architecture: string): Target[] {
  const stored = base.ggufRules(architecture);
  if (!stored) throw anotherBase(base, `its architecture is ${JSON.stringify(architecture)}`);
  const rules: TensorRules = Object.fromEntries(
    Object.entries(stored).map(([stem, own]) => [
      stem,
      own.map(({ name, rows, columns }) => ({
        name,
        rows: rows && (() => rows),
        columns: columns && (() => columns),
      })),
    ]),
  );
  const parts = ['attn_q', 'attn_k', 'attn_v'].map((part) => name.replace('attn_qkv', part));
  const found =
    rulesFor(rules, name) ??
    (name.includes('.attn_qkv.')
      ? parts.flatMap((part) => rulesFor(rules, part) ?? [])
      : [{ name }]);
  return found.map((rule) => ({ name: rule.name, rows: rule.rows?.(), columns: rule.columns?.() }));
}
