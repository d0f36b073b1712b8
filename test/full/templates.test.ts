import fs from 'node:fs';
import path from 'node:path';
import { beforeEach, expect, test } from 'vitest';
import { readTemplate } from '../../src/main/tasks/text/jinja/template.ts';
import { orSkip } from '../support/available.ts';
import { ROOT } from '../support/folders.ts';
import { openHost } from '../support/host.ts';
import { referencePython } from '../support/python.ts';
import { tinyCheckpoint } from '../support/tiny-checkpoint.ts';
import { tinyLlama } from '../support/tiny-llama.ts';

const TEMPLATES = path.join(ROOT, 'test/fixtures/templates');
const CONVERSATIONS = 60;

const reference = async (script: string, ...words: string[]) =>
  JSON.parse(await referencePython(path.join(ROOT, 'test/support', script), ...words));

beforeEach(async (context) => void (await orSkip(context, () => referencePython('--version'))));

test("every filter, test, method, operator and tag gives Jinja2's text", async () => {
  const cases: [string, string][] = await reference('jinja-reference.py');
  expect(cases.length).toBeGreaterThan(6000);
  const textOf = (template: string) => {
    try {
      return readTemplate(template)(new Map());
    } catch (error) {
      return error;
    }
  };
  const results = cases.map(([template, wanted]) => ({ template, wanted, got: textOf(template) }));
  expect(results.filter(({ wanted, got }) => got !== wanted)).toEqual([]);
});

test("conversations with tools and calls, sent over HTTP, give transformers' prompts", async () => {
  const files = fs.readdirSync(TEMPLATES).map((name) => path.join(TEMPLATES, name));
  const { bodies, prompts } = await reference(
    'template-reference.py',
    String(CONVERSATIONS),
    ...files,
  );
  const { call, post } = await openHost({ context: 16_384 });
  for (const file of files) {
    const source = tinyLlama({
      'config.json': tinyCheckpoint({ config: { max_position_embeddings: 16_384 } })['config.json'],
      'chat_template.jinja': fs.readFileSync(file, 'utf8'),
      'tokenizer_config.json': { bos_token: '<s>', eos_token: '</s>' },
    });
    await call('add', { source, name: 'tiny' });
    for (const [index, body] of bodies.entries()) {
      const echo =
        '{"echo": true, "max_tokens": 0, "skip_special_tokens": false, "model": "tiny", ';
      const reply = await (
        await post('/v1/chat/completions', null, { body: echo + body.slice(1) })
      ).json();
      expect(reply.choices?.[0].message.content ?? reply, `${path.basename(file)}: ${body}`).toBe(
        prompts[file][index],
      );
    }
  }
});
