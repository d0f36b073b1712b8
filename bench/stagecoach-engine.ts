import { execFileSync } from 'node:child_process';
import { Home } from '../src/main/home/home.ts';
import { blobsOfBlocks, totalBytes } from '../src/main/models/manifest.ts';
import { Store } from '../src/main/models/store.ts';
import type { Quantization } from '../src/shared/bridge.ts';
import type { Conditions, Engine, Trial } from './engine.ts';
import { peakBytesOfTree } from './process-tree.ts';
import { CLI, cold, startServer, type Answer, type Server } from './server.ts';

export const STAGECOACH = 'Stagecoach';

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

/** From an empty cache, and without speculation. */
export async function complete(server: Server, model: string, trial: Trial): Promise<Answer> {
  const body = { model, input_ids: trial.prompt, max_tokens: trial.newTokens };
  return cold(await server.ask({ ...body, ignore_eos: true, speculation: false }));
}

/** Stagecoach on a random checkpoint, measured through its HTTP API. */
export async function startStagecoach(
  home: string,
  model: string,
  conditions: Conditions,
): Promise<Engine> {
  const server = await startServer(home, { ...conditions, parallel: 1, device: 'cpu' });
  return {
    name: STAGECOACH,
    settings: 'int4',
    async generate(trial) {
      const answer = await complete(server, model, trial);
      // A stream carries no ids, but a random checkpoint spells each token with its own.
      return { ...answer, tokens: (answer.text.match(/\d+/g) ?? []).map(Number) };
    },
    peakBytes: () => peakBytesOfTree(server.pid),
    close: () => server.close(),
  };
}
