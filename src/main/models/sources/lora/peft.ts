// Reads an adapter that PEFT has saved: adapter_config.json and adapter_model.safetensors.
import vm from 'node:vm';
import { z } from 'zod';
import { messageOf, parseOrThrow } from '../../../../shared/errors.ts';
import type { SourceTensor } from '../../weights/source-tensor.ts';
import { besideFile, type ModelFiles } from '../model-files.ts';
import { readSafetensors } from '../safetensors.ts';
import type { Base } from './base.ts';
import { Refusals, type Lora, type Module, type Target } from './lora.ts';

const PATTERNS_MS = 2_000;

const patterns = z.record(z.string(), z.number()).nullish();
const configSchema = z.looseObject({
  peft_type: z.string().nullish(),
  task_type: z.string().nullish(),
  base_model_name_or_path: z.string().nullish(),
  r: z.int().positive().default(8),
  lora_alpha: z.number().default(8),
  use_rslora: z.boolean().nullish(),
  rank_pattern: patterns,
  alpha_pattern: patterns,
  target_modules: z.union([z.string(), z.array(z.string())]).nullish(),
  bias: z.string().nullish(),
  init_lora_weights: z.union([z.boolean(), z.string()]).nullish(),
});
type Config = z.infer<typeof configSchema>;

/** The settings that make an adapter something else than a sum of low-rank products, if they are set. */
const UNSERVED: Record<string, string> = {
  use_dora: 'DoRA',
  modules_to_save: 'adapters that replace whole modules',
  lora_bias: 'trained biases',
  trainable_token_indices: 'trained embeddings',
  target_parameters: 'adapters on experts or other bare parameters',
  alora_invocation_tokens: 'activated LoRA',
  layer_replication: 'repeated layers',
  use_qalora: 'QA-LoRA',
};
/** PEFT turns its further variants on by `use_…` or `…_config`. These are of training alone. */
const HARMLESS = /^(use_rslora|(loftq|eva|corda|astra|lora_ga|megatron|runtime)_config)$/;
/** The others, such as PiSSA, also change the base's weights, and PEFT does that again at each load. */
const PLAIN_STARTS: readonly unknown[] = [
  true,
  false,
  'gaussian',
  'eva',
  'orthogonal',
  'mica',
  'nora',
];

const HALF = /^(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.[^.]+)?\.weight$/;
const TEXT_MODEL = /^((language_)?model\.)*/;
const OTHER_SENSES = /(^|\.)(visual|(embed_)?(vision|audio)\w*|multi_modal_projector|mtp)\./;
const KINDS_OF_TENSOR: readonly (readonly [RegExp, string])[] = [
  [/lora_magnitude_vector/, 'DoRA'],
  [/\.bias$/, 'trained biases'],
  [/embed_tokens|lora_embedding/, 'adapters on embeddings'],
  [/(^|\.)lm_head\./, 'adapters on the head'],
  [/\.experts\./, 'adapters on experts'],
];

const isSet = (value: unknown): boolean =>
  value instanceof Object ? Object.keys(value).length > 0 : Boolean(value) || value === 0;

/** `file` is any of the adapter's files. With `isGlance`, weights that must be downloaded are not read. */
export async function readPeft(files: ModelFiles, file: string, isGlance = false): Promise<Lora> {
  const unnamed = new Refusals(file, undefined);
  if (/\.onnx_adapter$/i.test(file))
    throw unnamed.unserved(
      "ONNX Runtime's adapters",
      'Add the PEFT adapter that it was made from.',
    );
  if (/adapters\.safetensors$/i.test(file))
    throw unnamed.unserved(
      "MLX's adapters",
      'Fuse it into its base with mlx_lm.fuse, and add the result.',
    );
  const configFile = besideFile(file, 'adapter_config.json');
  const config = parseOrThrow(configSchema, await files.json(configFile), {
    code: 'config_unreadable',
    subject: configFile,
    remedy: 'Use the file that PEFT saved with the weights.',
  });
  const trainedOn = config.base_model_name_or_path || undefined;
  const refusals = new Refusals(configFile, trainedOn);
  refuseSettings(config, refusals);
  const weights = besideFile(file, 'adapter_model.safetensors');
  if (!files.has(weights) && files.has(besideFile(file, 'adapter_model.bin'))) {
    throw refusals.unserved(
      'adapter_model.bin, a file that only PyTorch can read',
      'Load it with PEFT and save it again, which writes adapter_model.safetensors.',
    );
  }
  const isAway = isGlance && files.bytesToFetch(weights) > 0;
  const tensors = isAway ? [] : await readSafetensors(await files.open(weights), weights);
  const ofText = tensors.filter(({ name }) => !OTHER_SENSES.test(name));
  const halves = ofText.map((tensor) => halfOf(tensor, refusals));
  const names = [...new Set(halves.map(({ module }) => module))];
  const [ranks, alphas] = (['rank_pattern', 'alpha_pattern'] as const).map((key) =>
    matchPatterns(names, key, config, refusals),
  );
  const scaleOf = (module: string, rank: number): number => {
    const stated = ranks?.get(module) ?? config.r;
    if (stated !== rank)
      throw refusals.damaged(`"${module}" has the rank ${rank}, and the config says ${stated}`);
    return (
      (alphas?.get(module) ?? config.lora_alpha) / (config.use_rslora ? Math.sqrt(rank) : rank)
    );
  };
  const { target_modules: targets } = config;
  return {
    trainedOn,
    modules: isAway ? [] : refusals.pair(halves, scaleOf),
    isOfAllLayers:
      Array.isArray(targets) &&
      !targets.some((target) => /(^|\.)\d+\./.test(target)) &&
      !['layers_to_transform', 'exclude_modules'].some((key) => isSet(config[key])),
    notes:
      ofText.length < tensors.length
        ? ['What it changes outside the text model, such as in a vision tower, was left out.']
        : [],
    targetsOf,
  };
}

function refuseSettings(config: Config, refusals: Refusals): void {
  const shown = (key: string): string => `"${key}": ${JSON.stringify(config[key]).slice(0, 200)}`;
  if (config.peft_type?.toUpperCase() !== 'LORA') {
    const kind = config.peft_type ? shown('peft_type') : 'it has no "peft_type"';
    throw refusals.unserved(`other kinds than PEFT's LoRA (${kind})`);
  }
  if ((config.task_type ?? 'CAUSAL_LM') !== 'CAUSAL_LM')
    throw refusals.unserved(
      `adapters for other tasks than generating text (${shown('task_type')})`,
    );
  if ((config.bias ?? 'none') !== 'none')
    throw refusals.unserved(`trained biases (${shown('bias')})`);
  for (const key of Object.keys(config).filter((key) => isSet(config[key]))) {
    const isVariant = /^use_|_config$/.test(key) && !HARMLESS.test(key);
    const what = Object.hasOwn(UNSERVED, key) ? UNSERVED[key] : isVariant && 'this variant of LoRA';
    if (what) throw refusals.unserved(`${what} (${shown(key)})`);
  }
  if (!PLAIN_STARTS.includes(config.init_lora_weights ?? true)) {
    throw refusals.unserved(
      `adapters that may need a changed base (${shown('init_lora_weights')})`,
      'Have PEFT save it as a plain LoRA, with path_initial_model_for_weight_conversion, or merge it into its base.',
    );
  }
}

function halfOf(
  tensor: SourceTensor,
  refusals: Refusals,
): { module: string; isUp: boolean; tensor: SourceTensor } {
  const [, module, side] = HALF.exec(tensor.name) ?? [];
  const kind = KINDS_OF_TENSOR.find(([names]) => names.test(tensor.name))?.[1];
  if (module !== undefined && kind === undefined) return { module, isUp: side === 'B', tensor };
  throw refusals.unserved(
    `${kind ?? 'adapters that replace weights'} (the tensor "${tensor.name}")`,
  );
}

/** Each module's value of the first pattern that matches the end of its name, as in PEFT. */
function matchPatterns(
  names: readonly string[],
  key: 'rank_pattern' | 'alpha_pattern',
  config: Config,
  refusals: Refusals,
): Map<string, number | undefined> {
  const match = (): [string, number | undefined][] => {
    const compiled = Object.entries(config[key] ?? {}).map(
      ([pattern, value]) => [new RegExp(`^(.*\\.)?(${pattern})$`), value] as const,
    );
    return names.map((name) => [name, compiled.find(([pattern]) => pattern.test(name))?.[1]]);
  };
  try {
    // A stranger's expression can take forever.
    const found: unknown = vm.runInNewContext('match()', { match }, { timeout: PATTERNS_MS });
    return new Map(found as ReturnType<typeof match>);
  } catch (error) {
    throw refusals.damaged(`its "${key}" can't be matched: ${messageOf(error)}`);
  }
}

/** A module is one of the base's matrices, or several that the checkpoint has fused. */
function targetsOf(module: Module, { record, matrices }: Base): Target[] {
  const replaced = (name: string, from: string, to: string): string =>
    name.replace(`.${from}.`, `.${to}.`);
  const own = `${module.name.replace(TEXT_MODEL, '')}.weight`;
  const renamed = Object.entries(record?.renamed ?? {}).find(([from]) => own.includes(`.${from}.`));
  const name = renamed ? replaced(own, ...renamed) : own;
  const fused = Object.entries({ ...record?.fused, gate_up_proj: ['gate_proj', 'up_proj'] });
  const [whole = '', parts = []] = fused.find(([one]) => name.includes(`.${one}.`)) ?? [];
  if (matrices.has(name) || parts.length === 0) return [{ name }];
  return parts.map((part) => ({ name: replaced(name, whole, part) }));
}
