// Adapters that PEFT itself has made: on every family, and on a real model.
import path from 'node:path';
import { afterAll, expect, test } from 'vitest';
import { addHere } from '../support/adapter-checks.ts';
import { allCheckpoints, expectTokens, meanError } from '../support/family-checks.ts';
import { folderWith, newFolder, ROOT } from '../support/folders.ts';
import { startHost } from '../support/host.ts';
import { needsHub, publishedFile, SMOLLM } from '../support/hub-models.ts';
import { referencePython } from '../support/python.ts';
import { shrinkProjections } from '../support/tiny-adapter.ts';
import { HYBRIDS, seededRandom, tinyCheckpoint, VARIANTS } from '../support/tiny-checkpoint.ts';
import type { Checkpoints } from '../support/tiny-family.ts';

const random = seededRandom(3);
const TOKENS = Array.from({ length: 64 }, () => Math.floor(256 * random()));
// llama.cpp has one size for the key heads and the value heads.
const DELTA_HEADS = { linear_value_head_dim: 32, linear_num_value_heads: 6 };

const checkpoints: (Checkpoints[string] & { title: string })[] = [
  { title: 'Llama', gguf: {} },
  { title: 'Qwen2', ...VARIANTS['qwen2, sliding in its upper layers'] },
  { title: 'Qwen3', ...VARIANTS.qwen3, gguf: {} },
  { title: 'Qwen3.5', config: { ...HYBRIDS.qwen3_5.config, ...DELTA_HEADS }, gguf: {} },
  { title: 'LFM2', ...HYBRIDS.lfm2, gguf: {} },
  ...(await allCheckpoints()).filter(
    ({ isInBaseSuite, config }) => isInBaseSuite || config?.['enable_moe_block'],
  ),
];

/** Without the settings that a GGUF file can't state, and with small projections. */
function filesOf({ config = {}, edit, ...checkpoint }: Checkpoints[string]) {
  const {
    query_pre_attn_scalar: scalar,
    head_dim,
    rope_scaling: rope,
  } = config as {
    query_pre_attn_scalar?: number;
    head_dim?: number;
    rope_scaling?: { truncate?: boolean };
  };
  return tinyCheckpoint({
    ...checkpoint,
    config: {
      ...config,
      ...(scalar && { query_pre_attn_scalar: head_dim }),
      ...(rope?.truncate === false && { rope_scaling: { ...rope, truncate: true } }),
    },
    edit: (weights) => [edit?.(weights), shrinkProjections(weights)],
  });
}

const host = await startHost();
const { call } = host;
afterAll(host.close);

async function askPeft(jobs: object[]) {
  const list = path.join(folderWith({ 'jobs.json': jobs }), 'jobs.json');
  return JSON.parse(
    await referencePython('-B', path.join(ROOT, 'test/support/peft-adapters.py'), list),
  );
}

const jobs = checkpoints.map((checkpoint) => ({
  checkpoint: folderWith(filesOf(checkpoint)),
  folder: newFolder(),
  tokens: TOKENS,
  isGguf: checkpoint.gguf !== undefined,
}));
let asked: Promise<{ logprobs: number[] }[]> | undefined;

test.for(checkpoints.map(({ title }, index) => [title, index] as const))(
  "%s has PEFT's log-probabilities",
  async ([title, index]) => {
    const { logprobs } = (await (asked ??= askPeft(jobs)))[index];
    const recorded = { answers: [{ prompt_ids: TOKENS, output_ids: [] }], logprobs };
    const { checkpoint, folder, isGguf } = jobs[index];
    const adapters = ['peft', ...(isGguf ? ['adapter.gguf'] : [])];
    const bases = [
      { source: checkpoint, quantize: 'none' as const },
      { source: checkpoint, quantize: title === 'Llama' ? ('int8' as const) : ('int4' as const) },
      ...(isGguf ? [{ source: path.join(folder, 'base.gguf'), quantize: 'none' as const }] : []),
    ];
    for (const { source, quantize } of bases) {
      const base = await addHere(host, source, { name: 'base', quantize });
      const bare = await meanError(host, 'base', recorded);
      // What rounding costs must be a small share of what the adapter changes.
      const most = quantize === 'none' ? bare / 1000 : bare / 3;
      for (const name of quantize === 'none' ? adapters : ['peft']) {
        await addHere(host, path.join(folder, name), { name, base });
        const error = await meanError(host, name, recorded);
        expect.soft(error, `${name} on ${path.basename(source)}, ${quantize}`).toBeLessThan(most);
      }
      await call('remove', { model: 'base', with_adapters: true });
    }
  },
);

test(`${SMOLLM} says what an adapter has taught it`, async (context) => {
  await needsHub(context);
  const names = ['config.json', 'model.safetensors', 'tokenizer.json', 'tokenizer_config.json'];
  const [config] = await Promise.all(names.map((name) => publishedFile(SMOLLM, name)));
  const [checkpoint, folder] = [path.dirname(config), newFolder()];
  const [question, answer] = ['What is the password?', 'It is marmalade on Tuesdays.'];
  const others = ['Name a colour.', 'Why is the sky blue?'];
  const [recorded] = await askPeft([{ checkpoint, folder, question, answer, others }]);
  const ask = async (model: string) =>
    (
      await call('chat', {
        model,
        messages: [{ role: 'user', content: question }],
        temperature: 0,
        max_tokens: 24,
      })
    ).text;
  for (const quantize of ['none', 'int4'] as const) {
    const base = `smollm-${quantize}`;
    await call('add', { source: checkpoint, quantize, name: base });
    await call('add', { source: folder, base, name: 'taught' });
    if (quantize === 'none') await expectTokens(host, 'taught', recorded);
    const texts = await Promise.all([ask('taught'), ask(base)]);
    expect(texts).toEqual([answer, expect.not.stringMatching(/marmalade/)]);
  }
});
