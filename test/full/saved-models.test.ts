// Folders as the Python libraries save them, drawn from a seed, against what those libraries make of them.
import fs from 'node:fs';
import path from 'node:path';
import { afterAll, expect, test } from 'vitest';
import { newFolder, ROOT } from '../support/folders.ts';
import { startHost } from '../support/host.ts';
import { python, referencePython } from '../support/python.ts';
import { tinyCheckpoint } from '../support/tiny-checkpoint.ts';

const SEED = process.env.FUZZ_SEED ?? '1';
const TIMES = Number(process.env.FUZZ_TIMES ?? 1);
const TIMEOUT_MS = 20 * 60_000 * TIMES;

const { call, url, greedy, close } = await startHost();
afterAll(close);

async function drawn(run: typeof python, script: string, count: number) {
  const file = path.join(ROOT, 'test/support', script);
  const cases = JSON.parse(await run(file, newFolder(), SEED, String(count * TIMES)));
  expect(cases).toHaveLength(count * TIMES);
  return cases;
}

test(
  "sentence-transformers folders give the original's vectors",
  async () => {
    for (const { folder, modules, requests } of await drawn(
      referencePython,
      'sentence-models.py',
      24,
    )) {
      await call('add', { source: folder, name: 'drawn' });
      for (const { vectors, ...request } of requests) {
        const response = await fetch(`${url}/v1/embeddings`, {
          method: 'POST',
          body: JSON.stringify({ model: 'drawn', ...request }),
        });
        const { data, error } = await response.json();
        const near = (vector: number[]) => {
          const digits = 4 - Math.log10(Math.max(1, ...vector.map(Math.abs)));
          return vector.map((value) => expect.closeTo(value, digits));
        };
        expect
          .soft(error ?? data.map(({ embedding }) => embedding), `${folder}\n${modules}`)
          .toEqual(vectors.map(near));
      }
    }
  },
  TIMEOUT_MS,
);

test.each([
  [4, python, 6],
  [5, referencePython, 36],
])(
  'checkpoints that transformers %i saved give its tokens',
  async (_, run, count) => {
    const tokenizer = JSON.stringify(tinyCheckpoint()['tokenizer.json']);
    for (const { folder, prompt, tokens } of await drawn(run, 'saved-checkpoints.py', count)) {
      fs.writeFileSync(path.join(folder, 'tokenizer.json'), tokenizer);
      await call('add', { source: folder, name: 'drawn', quantize: 'none' });
      expect.soft(await greedy('drawn', prompt, tokens.length), folder).toEqual(tokens);
    }
  },
  TIMEOUT_MS,
);

test(
  "LangChain's OpenAIEmbeddings is told which setting to change, and then gets the vectors",
  async () => {
    const [{ folder, requests }] = await drawn(referencePython, 'sentence-models.py', 1);
    await call('add', { source: folder, name: 'drawn' });
    const [{ input, vectors }] = requests;
    const script = path.join(ROOT, 'test/support/langchain-embeddings.py');
    const { refusal, vector } = JSON.parse(await referencePython(script, url, 'drawn', input[1]));
    expect(refusal).toMatch(/400.*check_embedding_ctx_length=False/);
    expect(vector).toEqual(vectors[1].map((value) => expect.closeTo(value, 3)));
  },
  TIMEOUT_MS,
);
