import fs from 'node:fs';
import path from 'node:path';
import { instructionSet } from '../src/shared/kernel-library.ts';
import { at } from '../src/shared/lists.ts';
import { seededTensor } from '../src/shared/seeded.ts';
import type { Status } from '../src/shared/status.ts';
import { realCheckpoint } from './checkpoints.ts';
import { newPrompt } from './engine.ts';
import { atLeast, comparePairs, type Measured } from './figures.ts';
import type { Options } from './options.ts';
import { owning } from './owned.ts';
import { holdInPageCache } from './page-cache.ts';
import { SMOLLM2_1700M } from './random-checkpoint.ts';
import { cold, startServer, type Server } from './server.ts';
import { complete, makeHome, MODEL, stagecoach } from './stagecoach-engine.ts';

const ADAPTER = 'adapted';
const RANK = 16;
const PROMPT_TOKENS = 512;
const NEW_TOKENS = 64;
const PAIRS_OF_ROUND = 2;

/** A PEFT adapter with random values on all projections of every layer. */
function writeAdapter(folder: string): void {
  const {
    hidden_size: hidden,
    intermediate_size: inner,
    num_hidden_layers: layers,
  } = SMOLLM2_1700M;
  const square = [hidden, hidden] as const;
  const shapes = {
    ...Object.fromEntries(['q', 'k', 'v', 'o'].map((name) => [`self_attn.${name}_proj`, square])),
    'mlp.gate_proj': [inner, hidden],
    'mlp.up_proj': [inner, hidden],
    'mlp.down_proj': [hidden, inner],
  } as const;
  const tensors = Array.from({ length: layers }, (_, layer) =>
    Object.entries(shapes).flatMap(([name, [rows, columns]]) => {
      const stem = `base_model.model.model.layers.${layer}.${name}`;
      return [
        seededTensor(`${stem}.lora_A.weight`, 'float32', [RANK, columns], -0.25, 0.25),
        seededTensor(`${stem}.lora_B.weight`, 'float32', [rows, RANK], -0.25, 0.25),
      ];
    }),
  ).flat();
  let end = 0;
  const entries = tensors.map(({ name, shape, data }) => [
    name,
    { dtype: 'F32', shape, data_offsets: [end, (end += data.length)] },
  ]);
  const header = Buffer.from(JSON.stringify(Object.fromEntries(entries)));
  const length = Buffer.alloc(8);
  length.writeBigUInt64LE(BigInt(header.length));
  fs.mkdirSync(folder);
  const bytes = Buffer.concat([length, header, ...tensors.map(({ data }) => data)]);
  fs.writeFileSync(path.join(folder, 'adapter_model.safetensors'), bytes);
  const config = { peft_type: 'LORA', r: RANK, lora_alpha: RANK };
  fs.writeFileSync(path.join(folder, 'adapter_config.json'), JSON.stringify(config));
}

/** Tokens a second, for a long prompt and for an answer after a short one. */
async function ratesOf(
  server: Server,
  model: string,
): Promise<{ prefill: number; decode: number }> {
  const { firstTokenMs } = cold(await complete(server, model, newPrompt(PROMPT_TOKENS), 1));
  const timeMs = async (tokens: number): Promise<number> => {
    const startMs = performance.now();
    cold(await complete(server, model, newPrompt(16), tokens));
    return performance.now() - startMs;
  };
  const decodeMs = (await timeMs(NEW_TOKENS + 1)) - (await timeMs(1));
  return { prefill: (1000 * PROMPT_TOKENS) / firstTokenMs, decode: (1000 * NEW_TOKENS) / decodeMs };
}

/** An adapter against its base, which runs in a host of its own that has never loaded one. */
export async function measureAdapter(
  folder: string,
  { threads, rounds }: Options,
): Promise<Measured> {
  const checkpoint = await realCheckpoint('1.7B');
  const [bareHome, home, source] = ['bare', 'home', ADAPTER].map((name) =>
    path.join(folder, name),
  ) as [string, string, string];
  for (const one of [bareHome, home]) await makeHome(one, checkpoint);
  writeAdapter(source);
  stagecoach(home, ['add', source, '--base', MODEL]);
  console.error('Measuring an adapter against its base');
  return owning(async (own) => {
    const flags = { threads, context: 1024, parallel: 1, device: 'cpu' };
    const [bare, adapted] = [
      own(await startServer(bareHome, flags)),
      own(await startServer(home, flags)),
    ];
    for (const blobs of [bareHome, home].map((one) => path.join(one, 'blobs')))
      own(holdInPageCache(fs.readdirSync(blobs).map((name) => path.join(blobs, name))));
    const answers = [];
    const prompt = newPrompt(16);
    for (const [server, model] of [
      [bare, MODEL],
      [adapted, ADAPTER],
    ] as const)
      answers.push((await complete(server, model, prompt, 16)).text);
    if (answers[0] === answers[1]) throw new Error('The adapter changes nothing');
    const { kernels } = at((stagecoach(home, ['status']) as Status).stages, 0);
    if (kernels !== instructionSet()) throw new Error(`The model runs on the kernels "${kernels}"`);

    const pairs: Record<'ours' | 'base', Awaited<ReturnType<typeof ratesOf>>>[] = [];
    for (let pair = 0; pair < PAIRS_OF_ROUND * rounds; pair++)
      pairs.push({ base: await ratesOf(bare, MODEL), ours: await ratesOf(adapted, ADAPTER) });
    const comparisons = (['decode', 'prefill'] as const).map((phase) =>
      comparePairs(
        `1.7B with an adapter of rank ${RANK}: ${phase}, tok/s`,
        'its base',
        pairs.map(({ ours }) => ours[phase]),
        pairs.map(({ base }) => base[phase]),
      ),
    );
    return {
      comparisons,
      targets: comparisons.map(({ name, ratio }) => atLeast(name, ratio, 0.9)),
    };
  });
}
