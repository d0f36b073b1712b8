// Each family's GGUF files against llama.cpp. A family needs a converter in support/llama-cpp/converters/,
// and `gguf` in one of its checkpoints in support/families/.
import path from 'node:path';
import { afterAll, expect, test } from 'vitest';
import * as registry from '../../src/main/models/families/registry.ts';
import { allCheckpoints } from '../support/family-checks.ts';
import { folderWith, newFolder } from '../support/folders.ts';
import { startHost } from '../support/host.ts';
import { askLlamaCpp, errorsOf } from '../support/llama-cpp.ts';
import { HYBRIDS, seededRandom, tinyCheckpoint, VARIANTS } from '../support/tiny-checkpoint.ts';

/**
 * Both engines round the activations that meet a quantised matrix. So our mean error may be half as large
 * again as llama.cpp's own, or else `rounded`. Unrelated models are 1.5 apart.
 */
const TOLERANCE = { floats: 2e-4, rounded: 0.02 };
const random = seededRandom(3);
const TOKENS = Array.from({ length: 96 }, () => Math.floor(256 * random()));

const changed = (checkpoint, config: object, gguf = {}) => ({
  ...checkpoint,
  config: { ...checkpoint.config, ...config },
  gguf,
});
/** K-quants need rows of 256. */
const WIDE = { hidden_size: 256, intermediate_size: 512, num_hidden_layers: 3 };
const MIXES = { types: ['Q4_K_M', 'Q2_K', 'Q3_K_M', 'Q5_K_M', 'IQ4_XS', 'F16', 'BF16'] };
// llama.cpp has one size for the key heads and the value heads.
const DELTA_HEADS = { linear_value_head_dim: 32, linear_num_value_heads: 6 };
const YARN = { rope_type: 'yarn', factor: 4, original_max_position_embeddings: 256 };

const CHECKPOINTS = {
  Llama: changed({}, {}),
  'Llama, wide and tied': changed({}, { ...WIDE, tie_word_embeddings: true }, MIXES),
  "Llama with Llama 3's scaling": changed(VARIANTS['llama 3 rotary scaling'], {}),
  'Llama with linear scaling': changed(VARIANTS['linear rotary scaling'], {}),
  Mistral: changed(VARIANTS['mistral with a sliding window'], { head_dim: 32 }),
  Qwen2: changed(VARIANTS['qwen2, sliding in its upper layers'], { use_sliding_window: false }),
  'Qwen3 with YaRN': changed(VARIANTS.qwen3, { rope_scaling: YARN }),
  'Qwen3.5': changed(HYBRIDS.qwen3_5, DELTA_HEADS),
  'Qwen3.5, wide': changed(
    HYBRIDS.qwen3_5,
    { ...WIDE, ...DELTA_HEADS, linear_num_value_heads: 8 },
    { types: ['Q4_K_M'] },
  ),
  LFM2: changed(HYBRIDS.lfm2, {}),
};
const checkpoints = [
  ...Object.entries(CHECKPOINTS).map(([title, checkpoint]) => ({ title, ...checkpoint })),
  ...(await allCheckpoints()).filter(({ gguf }) => gguf),
];

const host = await startHost();
afterAll(host.close);

test('every family declares its GGUF form, and is compared here', () => {
  const compared = checkpoints.map((one) => tinyCheckpoint(one)['config.json']['model_type']);
  const lacking = Object.values(registry).filter(
    ({ gguf, modelTypes }) => !gguf || !modelTypes.some((type) => compared.includes(type)),
  );
  expect(lacking.map(({ modelTypes }) => modelTypes)).toEqual([]);
});

test.for(checkpoints.map((one) => [one.title, one] as const))(
  "%s has llama.cpp's log-probabilities",
  async ([title, checkpoint], context) => {
    const { types = ['F32', 'Q8_0', 'Q4_0'], tolerance = {} } = checkpoint.gguf;
    const limits = { ...TOLERANCE, ...tolerance };
    const folder = newFolder();
    const shared = {
      checkpoint: folderWith(tinyCheckpoint(checkpoint)),
      floats: path.join(folder, 'floats'),
      tokens: TOKENS,
    };
    const jobs = types.map((type) => ({
      ...shared,
      type,
      file: path.join(folder, `${type}.gguf`),
    }));
    const results = await askLlamaCpp(context, jobs);
    for (const [index, { type, file }] of jobs.entries()) {
      const errorsAs = async (quantize?: 'none') => {
        await host.call('add', { source: file, name: 'tiny', quantize });
        return errorsOf(host, 'tiny', TOKENS, results[index]);
      };
      const unpacked = (await errorsAs('none')).ours;
      expect.soft(unpacked, `${title} as ${type}, in float32`).toBeLessThan(limits.floats);
      if (type === 'F32') continue;
      const { ours, theirs } = await errorsAs();
      expect.soft(ours, `${title} as ${type}`).toBeLessThan(Math.max(1.5 * theirs, limits.rounded));
    }
  },
);
