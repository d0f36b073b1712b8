import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { createInterface } from 'node:readline';
import { packagePath } from '../src/main/programs/installation.ts';
import { sum } from '../src/shared/lists.ts';
import type { Status } from '../src/shared/status.ts';
import type { Engine } from './engine.ts';

const CLI = packagePath('dist/main/cli/main.js');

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

interface Completion {
  choices: [{ output_ids: number[] }];
  meta_info: { tokens_per_s: number };
}

/** A real `stagecoach serve`, measured through its HTTP API. */
export async function startStagecoach(
  home: string,
  model: string,
  threads: number,
): Promise<Engine> {
  const flags = ['--home', home, '--port', '0', '--threads', String(threads), '--json'];
  const child = spawn(process.execPath, [CLI, 'serve', ...flags], {
    stdio: ['ignore', 'pipe', 'ignore'],
  });
  const [line] = (await once(createInterface(child.stdout), 'line')) as [string];
  const { url } = JSON.parse(line) as { url: string };
  return {
    async generate({ prompt, newTokens }) {
      const body = JSON.stringify({
        model,
        input_ids: prompt,
        max_tokens: newTokens,
        temperature: 0,
        ignore_eos: true,
      });
      const startMs = performance.now();
      const response = await fetch(`${url}/v1/completions`, { method: 'POST', body });
      if (!response.ok) throw new Error(await response.text());
      const { choices, meta_info: timings } = (await response.json()) as Completion;
      const decodeMs = (1000 * (newTokens - 1)) / timings.tokens_per_s;
      // All else that the client waited for counts against the first token.
      return {
        firstTokenMs: performance.now() - startMs - decodeMs,
        decodeMs,
        tokens: choices[0].output_ids,
      };
    },
    peakBytes() {
      const { stages } = stagecoach(home, ['status']) as Status;
      return Promise.resolve(sum(stages.map((stage) => stage.peak_rss_bytes)));
    },
    async close() {
      child.kill();
      await once(child, 'exit');
    },
  };
}
