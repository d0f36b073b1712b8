import { execFileSync } from 'node:child_process';
import { createHash } from 'node:crypto';
import fs from 'node:fs';
import path from 'node:path';
import { Home } from '../src/main/home/home.ts';
import { ownProcesses } from '../src/main/machine/sensors/linux.ts';
import { blobsOfBlocks, totalBytes } from '../src/main/models/manifest.ts';
import { Store } from '../src/main/models/store.ts';
import { packagePath } from '../src/main/programs/installation.ts';
import type { Quantization } from '../src/shared/bridge.ts';
import { instructionSet } from '../src/shared/kernel-library.ts';
import { at, least, sum } from '../src/shared/lists.ts';
import type { Status } from '../src/shared/status.ts';
import { cached, recipeOf } from './cache.ts';
import { coldTrial, type Conditions, type Engine, type Timing, type Trial } from './engine.ts';
import { holdInPageCache } from './page-cache.ts';
import { peakBytesOfTree } from './process-tree.ts';
import { CLI, cold, startServer, type Answer, type Server } from './server.ts';

export const STAGECOACH = 'Stagecoach';
export const MODEL = 'measured';
const LOAD_WATCH_MS = 50;

export function stagecoach(
  home: string,
  words: string[],
  variables: NodeJS.ProcessEnv = {},
): unknown {
  const parameters = [CLI, ...words, '--home', home, '--json'];
  return JSON.parse(
    execFileSync(process.execPath, parameters, {
      encoding: 'utf8',
      env: { ...process.env, ...variables },
      stdio: ['ignore', 'pipe', 'inherit'],
    }),
  );
}

export function addModel(
  home: string,
  checkpoint: string,
  name: string,
  quantization: Quantization = 'int4',
): void {
  stagecoach(home, ['add', checkpoint, '--no-private', '--name', name, '--quantize', quantization]);
}

/** A model's graphs and weights, without its tokenizer. */
export async function storedBytes(home: string, model: string): Promise<number> {
  const { manifest } = await new Store(new Home(home)).model(model);
  return totalBytes(blobsOfBlocks(manifest.blocks));
}

/** Of the code that decides what an import stores. `lower/` runs only when a model loads. */
function importersHash(): string {
  const folder = packagePath('src/main/models');
  const hash = createHash('sha256');
  for (const file of fs.readdirSync(folder, { recursive: true, encoding: 'utf8' }).sort()) {
    if (file.endsWith('.ts') && !file.startsWith('lower'))
      hash.update(fs.readFileSync(path.join(folder, file)));
  }
  return hash.digest('hex');
}

/** Makes `home` hold a random checkpoint in int4, under the name `MODEL`. */
export async function makeHome(home: string, checkpoint: string): Promise<void> {
  const recipe = [recipeOf(checkpoint), importersHash()];
  const template = await cached(`${path.basename(checkpoint)}-home`, recipe, (folder) =>
    addModel(folder, checkpoint, MODEL),
  );
  fs.cpSync(template, home, { recursive: true });
}

/** Greedily, and without speculation. */
export function complete(
  server: Server,
  model: string,
  prompt: readonly number[],
  newTokens: number,
): Promise<Answer> {
  const body = { model, input_ids: prompt, max_tokens: newTokens };
  return server.ask({ ...body, ignore_eos: true, speculation: false });
}

async function timeTrial(
  server: Server,
  { prompts, newTokens, cachedTokens }: Trial,
): Promise<Timing> {
  const startMs = performance.now();
  const answers = await Promise.all(
    prompts.map((prompt) => complete(server, MODEL, prompt, newTokens)),
  );
  const lastTokenMs = performance.now() - startMs;
  if (cachedTokens === 0) answers.forEach(cold);
  if (answers.some(({ usage }) => usage.completion_tokens !== newTokens))
    throw new Error(`An answer has fewer than ${newTokens} tokens`);
  // A stream carries no ids, but a random checkpoint spells each token as one number.
  const firstTokens = sum(answers.map(({ firstText }) => firstText.match(/\d+/g)?.length ?? 1));
  return {
    firstTokenMs: least(answers.map(({ firstTokenMs }) => firstTokenMs)),
    lastTokenMs,
    laterTokens: prompts.length * newTokens - firstTokens,
  };
}

/** Stagecoach on a home from `makeHome`, measured through its HTTP API. */
export async function startStagecoach(
  home: string,
  { threads, context, sequences }: Conditions,
): Promise<Engine> {
  const server = await startServer(home, { threads, context, parallel: sequences, device: 'cpu' });
  let peakBytes = 0;
  const notePeak = (): number => (peakBytes = Math.max(peakBytes, peakBytesOfTree(server.pid)));
  // Processes that live only while the model loads count too.
  const watch = setInterval(notePeak, LOAD_WATCH_MS);
  try {
    await timeTrial(server, coldTrial(16, 2));
    const { kernels } = at((stagecoach(home, ['status']) as Status).stages, 0);
    if (kernels !== instructionSet()) throw new Error(`The model runs on the kernels "${kernels}"`);
  } catch (error) {
    await server.close();
    throw error;
  } finally {
    clearInterval(watch);
  }
  const blobs = path.join(home, 'blobs');
  const weights = holdInPageCache(fs.readdirSync(blobs).map((name) => path.join(blobs, name)));
  return {
    name: STAGECOACH,
    settings: 'default',
    generate: (trial) => timeTrial(server, trial).finally(notePeak),
    cpuSeconds: () => ownProcesses().get(server.pid ?? 0) ?? 0,
    peakBytes: notePeak,
    close: () => weights.close().then(() => server.close()),
  };
}
