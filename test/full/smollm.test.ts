import fs from 'node:fs';
import path from 'node:path';
import OpenAI from 'openai';
import { beforeEach, describe, expect, test } from 'vitest';
import { json, ON_LOOPBACK, serve } from '../support/cli.ts';
import { newFolder } from '../support/folders.ts';
import { needsHub, SMOLLM } from '../support/hub-models.ts';
import { REFERENCE } from '../support/reference.ts';

const model = 'SmolLM2-135M-Instruct';
const clientOf = (url: string) =>
  new OpenAI({ baseURL: `${url}/v1`, apiKey: 'unused', maxRetries: 0 });

async function twoHosts(homeA: string) {
  const homeB = newFolder();
  const { invite } = await json(homeA, 'network', 'create');
  const a = await serve(homeA, ...ON_LOOPBACK, '--max-layers', '10');
  await json(homeB, 'network', 'join', invite);
  await serve(
    homeB,
    ...ON_LOOPBACK,
    '--contribute',
    'always',
    '--max-layers',
    '20',
    '--peer',
    a.peerAddress,
  );
  return { url: a.url, homeB };
}

describe(SMOLLM, () => {
  beforeEach(needsHub);

  test(
    'streams a sensible answer over two hosts, the second of which starts empty',
    { tags: 'smoke' },
    async () => {
      const homeA = newFolder();
      const { bytes } = await json(homeA, 'add', SMOLLM);
      const [listed] = await json(homeA, 'catalogue');
      expect([listed.source, listed.stored_bytes / bytes]).toEqual([SMOLLM, expect.closeTo(1, 1)]);
      const { url, homeB } = await twoHosts(homeA);
      const pieces = [];
      const messages = [{ role: 'user' as const, content: 'What is the capital of France?' }];
      for await (const chunk of await clientOf(url).chat.completions.create({
        model,
        messages,
        stream: true,
        max_tokens: 40,
      })) {
        pieces.push(chunk.choices[0].delta.content ?? '');
      }
      expect(pieces.join('')).toMatch(/capital of France is Paris/);
      expect(pieces.filter(Boolean).length).toBeGreaterThan(5);

      const [statusA, statusB] = [await json(homeA, 'status'), await json(homeB, 'status')];
      expect(statusA.stages.map(({ layers }) => layers)).toEqual([[0, 10], null]);
      expect(statusB.stages).toMatchObject([
        { model, layers: [10, 30], device: 'cpu', fraction_on_target: 1, active_sequences: 0 },
      ]);
      expect(statusB.stages[0].runs).toBeGreaterThan(5);
      expect(statusB.stages[0].peak_rss_bytes).toBeLessThan(statusB.memory.reserved_bytes);
      const blobs = path.join(homeB, 'blobs');
      const fetched = fs
        .readdirSync(blobs)
        .reduce((total, name) => total + fs.statSync(path.join(blobs, name)).size, 0);
      // Two thirds of the layers, and neither embedding nor head.
      expect(fetched / bytes).toBeCloseTo(0.53, 1);
    },
  );

  test("in float32 gives transformers' tokens on one worker, on three, and across two hosts", async () => {
    const home = newFolder();
    await json(home, 'add', SMOLLM, '--quantize', 'none');
    const check = async (url: string, layers: unknown[]) => {
      for (const { messages, prompt_tokens, output_ids, text } of REFERENCE.real) {
        const reply = await clientOf(url).chat.completions.create({
          model,
          messages,
          temperature: 0,
          max_tokens: output_ids.length,
        });
        expect(reply).toMatchObject({
          choices: [{ output_ids, message: { content: text } }],
          usage: { prompt_tokens },
          meta_info: { route: layers.map((range) => ({ layers: range })) },
        });
      }
    };
    for (const [stages, layers] of [
      ['1', [[0, 30]]],
      [
        '3',
        [
          [0, 10],
          [10, 20],
          [20, 30],
        ],
      ],
    ] as [string, unknown[]][]) {
      const host = await serve(home, '--stages', stages);
      await check(host.url, layers);
      await host.stop();
    }
    await check((await twoHosts(home)).url, [[0, 10], [10, 30], null]);
  });
});
