// Tiny LoRA adapters with seeded random values, as PEFT saves them. scripts/record-families.py runs these
// same files through PEFT, so any change here needs its group "adapters" recorded again.
import { ggufBytes } from '../../bench/gguf-bytes.ts';
import { safetensors, seededRandom, tinyCheckpoint, type Weights } from './tiny-checkpoint.ts';
import { decoderOf } from './tiny-family.ts';
import { floatTensor, ggufName, inGgufOrder } from './tiny-gguf.ts';

const PROJECTIONS = ['q', 'k', 'v', 'o', 'gate', 'up', 'down'].map((name) => `${name}_proj`);

export interface AdapterOptions {
  /** The checkpoint that it is for. */
  base?: Parameters<typeof tinyCheckpoint>[0];
  seed?: number;
  config?: Record<string, unknown>;
  /** What the config's patterns come to, worked out by hand. */
  rankOf?: (module: string) => number;
  dtype?: string;
  edit?: (weights: Weights) => void;
}

function draw({ base, seed = 1, config: changes, rankOf, edit }: AdapterOptions) {
  const config = {
    peft_type: 'LORA',
    task_type: 'CAUSAL_LM',
    base_model_name_or_path: 'acme/tiny',
    r: 4,
    lora_alpha: 8,
    target_modules: PROJECTIONS,
    layers_to_transform: undefined as number[] | undefined,
    ...changes,
  };
  let matrices: Weights = {};
  tinyCheckpoint({ ...base, edit: (drawn) => void (matrices = drawn) });
  const random = seededRandom(seed);
  const values = (shape: number[], spread: number) => ({
    shape,
    values: Float32Array.from({ length: shape[0] * shape[1] }, () => spread * (2 * random() - 1)),
  });
  const weights: Weights = {};
  for (const [name, { shape }] of Object.entries(matrices)) {
    const [, module, layer, kind] = /^(model\.layers\.(\d+)\.\w+\.(\w+))\.weight$/.exec(name) ?? [];
    if (!config.target_modules.includes(kind)) continue;
    if (config.layers_to_transform?.includes(Number(layer)) === false) continue;
    const rank = rankOf?.(module) ?? config.r;
    weights[`base_model.model.${module}.lora_A.weight`] = values(
      [rank, shape[1]],
      shape[1] ** -0.5,
    );
    weights[`base_model.model.${module}.lora_B.weight`] = values([shape[0], rank], rank ** -0.5);
  }
  edit?.(weights);
  return { config, weights };
}

/** The files of an adapter, by name. */
export function tinyAdapter(options: AdapterOptions = {}) {
  const { config, weights } = draw(options);
  return {
    'adapter_config.json': config,
    'adapter_model.safetensors': safetensors(weights, options.dtype),
  };
}

/** The same adapter of a Llama, as llama.cpp's converter writes it. */
export function tinyGgufAdapter(options: AdapterOptions = {}, metadata = {}) {
  const { config, weights } = draw(options);
  const tensors = Object.entries(weights).map(([name, weight]) => {
    const [, module, side] = /^base_model\.model\.(.+)\.lora_([AB])\.weight$/.exec(name)!;
    const values = side === 'B' ? inGgufOrder(module, weight, 16) : weight.values;
    return [
      `${ggufName(module)}.weight.lora_${side.toLowerCase()}`,
      floatTensor(weight.shape, values),
    ];
  });
  const known = {
    'general.architecture': 'llama',
    'general.type': 'adapter',
    'adapter.type': 'lora',
    'adapter.lora.alpha': config.lora_alpha,
  };
  return ggufBytes({ ...known, ...metadata }, Object.fromEntries(tensors));
}

/** Makes a base's projections small beside an adapter's updates, so that their rounding hides no mistake. */
export function shrinkProjections(weights: Weights) {
  for (const [name, weight] of Object.entries(weights)) {
    if (/_proj|\.w[123]\.|_linear\./.test(name) && weight.shape.length > 1)
      weight.values = weight.values.map((value) => value / 16);
  }
}

/** A Llama whose columns differ in size, so that int4 balances them by factors far from 1. */
export const UNEVEN = {
  config: { num_hidden_layers: 2 },
  draw: decoderOf((drawing, layer, config) => {
    drawing.attention(`${layer}.self_attn`, config);
    drawing.mlp(`${layer}.mlp`, config.hidden_size, config.intermediate_size);
  }),
  edit: shrinkProjections,
};

/** What the reference covers. */
export const ADAPTERS = {
  plain: {},
  patterned: {
    seed: 2,
    dtype: 'BF16',
    config: {
      use_rslora: true,
      lora_alpha: 3,
      target_modules: ['q_proj', 'v_proj', 'up_proj', 'down_proj'],
      layers_to_transform: [1, 4, 5],
      // The first pattern that matches counts.
      rank_pattern: { 'layers.4.self_attn.v_proj': 1, v_proj: 7, 'mlp\\.(up|gate)_proj': 20 },
      alpha_pattern: { '^model.layers.1.mlp.down_proj': 9, q_proj: 0.5 },
    },
    rankOf: (module) =>
      module.endsWith('v_proj')
        ? module.includes('.4.')
          ? 1
          : 7
        : /up_proj/.test(module)
          ? 20
          : 4,
  },
  uneven: { base: UNEVEN, seed: 3, config: { r: 8, lora_alpha: 40 } },
} satisfies Record<string, AdapterOptions>;
