// Other makers' clients against a published model. Each runs with an empty environment, in a network
// namespace that has no way out.
import { execFile } from 'node:child_process';
import fs from 'node:fs';
import path from 'node:path';
import { promisify } from 'node:util';
import { beforeEach, describe, expect, test, type TestContext } from 'vitest';
import { CLIENTS } from '../../src/renderer/connect/clients.ts';
import { orSkip } from '../support/available.ts';
import { nodeClients, pythonClients } from '../support/clients/installed.ts';
import { newFolder, ROOT } from '../support/folders.ts';
import { hostIn } from '../support/host-process.ts';
import { startHost } from '../support/host.ts';
import { needsHub, SMOLLM } from '../support/hub-models.ts';
import { Namespace } from '../support/namespaces.ts';
import { reciter } from '../support/reciter.ts';
import { REFERENCE } from '../support/reference.ts';
import { TEMPLATES } from '../support/chat-formats.ts';

const model = 'SmolLM2-135M-Instruct';
const encoder = 'all-MiniLM-L6-v2';
const url = 'http://127.0.0.1:7878';
const FLAGS = { discovery: 'off', peer_host: '127.0.0.1', peer_port: 0, spot_check: 0 } as const;
const SERVING = { ...FLAGS, port: 7878, api_key: 'secret' };
const scriptOf = (name: string) => path.join(ROOT, 'test/support/clients', name);

let stocked: Promise<string> | undefined;
/** A home with the models. They are fetched once, outside the namespaces. */
function stockedHome() {
  return (stocked ??= startHost().then(async ({ call, close, home }) => {
    await call('add', { source: SMOLLM });
    await call('add', { source: `Xenova/${encoder}` });
    await close();
    return home.folder;
  }));
}

async function sealed(context: TestContext) {
  const pc = await orSkip(context, () => new Namespace());
  const home = newFolder();
  async function run(words: string[], variables: Record<string, string> = {}) {
    const given = Object.entries({ HOME: home, ...variables }).map((pair) => pair.join('='));
    const [command, ...rest] = [...pc.enter, 'env', '-i', ...given, ...words];
    const running = promisify(execFile)(command, rest, { cwd: home, timeout: 240_000 });
    running.child.stdin!.end();
    return (await running).stdout;
  }
  return { pc, home, run };
}

/** What the Connect screen shows for a client, with the key filled in. */
const settingsOf = (client: keyof typeof CLIENTS, name: string, context?: number) =>
  CLIENTS[client]
    .text({ url, model: name, context, needsKey: true })
    .replace('YOUR_API_KEY', 'secret');

beforeEach(needsHub);

test('the official clients and LangChain call a tool and read its result, over two hosts', async (context) => {
  const [packages, python] = await orSkip(context, () =>
    Promise.all([nodeClients(), pythonClients()]),
  );
  const { pc, run } = await sealed(context);
  const a = await hostIn(
    pc,
    { ...SERVING, name: 'a', max_layers: 10, context: 1024 },
    await stockedHome(),
  );
  const { invite } = await a.call('network_create', {});
  const peer = [(await a.status()).network!.address!];
  const b = await hostIn(pc, { ...FLAGS, name: 'b', contribute: 'always', peer });
  await b.call('network_join', { invite });
  const { stages } = await a.call('load', { model });
  expect(stages.map((stage) => stage.peer?.name)).toEqual([undefined, 'b', undefined]);

  // Ollama's API can't force a call, and so small a model makes one only after examples.
  const examples = [
    ['Italy', 'Rome'],
    ['the French Republic', 'Paris'],
    ['the Italian Republic', 'Rome'],
  ].flatMap(([country, city]) => [
    { role: 'user', content: `What is the capital of ${country}?` },
    { role: 'assistant', tool_calls: [{ function: { name: 'Capital', arguments: { city } } }] },
    { role: 'tool', tool_name: 'Capital', content: `The capital of ${country} is ${city}.` },
    { role: 'assistant', content: `It is ${city}.` },
  ]);
  const [{ text: sentence, vector: numbers }] = REFERENCE.embeddings;
  const variables = { EXAMPLES: JSON.stringify(examples), SENTENCE: sentence };
  const resultsOf = async (...words: string[]) =>
    JSON.parse(await run([...words, url, model, encoder], variables));

  const capital = { city: expect.toBeOneOf(['Paris', 'Rome']) };
  const round = { call: ['Capital', capital], text: expect.stringContaining('Paris') };
  const cached = expect.toSatisfy((tokens) => tokens > 100);
  const vector = numbers.map((value) => expect.closeTo(value, 3));
  const loaded = expect.arrayContaining([`${model}:latest`]);
  const expected = {
    openai: { ...round, cached, missing: 404 },
    anthropic: { ...round, cached, missing: 404 },
    ollama: { ...round, missing: 404, vector, loaded },
  };
  expect
    .soft(await resultsOf(process.execPath, scriptOf('sdks.mjs'), packages))
    .toMatchObject(expected);
  expect.soft(await resultsOf(python, scriptOf('sdks.py'))).toMatchObject(expected);
  const chain = { ...round, chat: expect.stringContaining('Paris'), parsed: capital };
  expect.soft(await resultsOf(python, scriptOf('chains.py'))).toEqual({
    chats: { completions: chain, responses: chain, anthropic: chain, ollama: chain },
    vectors: [vector, vector],
  });

  const snippets = (['langchain', 'openai', 'anthropic', 'ollama'] as const).map((name) =>
    settingsOf(name, model),
  );
  const greetings = (await run([python, '-c', snippets.join('\nprint("|")\n')])).split('|\n');
  expect(greetings).toEqual(Array(4).fill(greetings[0]));
  expect(greetings[0]).toMatch(/Hello/);
});

/** An agent's own instructions and tools are more than SmolLM2's context holds, so most are left out. */
const AGENTS = {
  codex: {
    answer: /Paris/,
    call: { name: 'exec_command', arguments: { cmd: 'echo $((6 * 7))' } },
    commandOf(packages: string, home: string, settings: string) {
      fs.mkdirSync(path.join(home, '.codex'), { recursive: true });
      fs.writeFileSync(path.join(home, 'instructions.md'), 'You are a helpful assistant.');
      const short = [
        `model_instructions_file = ${JSON.stringify(path.join(home, 'instructions.md'))}`,
        ...['include_permissions_instructions = false', 'include_environment_context = false'],
        ...['agents.enabled = false', 'features.goals = false', 'features.plugins = false'],
        // The namespace and the empty folder are its sandbox here.
        'sandbox_mode = "danger-full-access"',
      ];
      fs.writeFileSync(path.join(home, '.codex/config.toml'), [settings, ...short].join('\n'));
      const main = path.join(packages, 'node_modules/@openai/codex/bin/codex.js');
      return [process.execPath, main, 'exec', '--skip-git-repo-check'];
    },
  },
  claude: {
    // It describes its environment after the question, and so small a model goes on about that.
    answer: /Paris|Environment/,
    call: { name: 'Read', arguments: { file_path: 'answer.txt' } },
    commandOf(packages: string, home: string, settings: string) {
      fs.writeFileSync(path.join(home, 'stagecoach.json'), settings);
      fs.writeFileSync(path.join(home, 'answer.txt'), '42\n');
      const main = `node_modules/@anthropic-ai/claude-code-linux-${process.arch}/claude`;
      const short = ['--tools', 'Read', '--system-prompt', 'You are a helpful assistant.'];
      return [path.join(packages, main), '--settings', 'stagecoach.json', ...short, '-p'];
    },
  },
};

describe.each(['codex', 'claude'] as const)('the coding agent %s', (name) => {
  test("completes a turn with the Connect screen's settings, and runs a tool", async (context) => {
    const packages = await orSkip(context, nodeClients);
    const { pc, home, run } = await sealed(context);
    const host = await hostIn(
      pc,
      { ...SERVING, name: 'a', parallel: 1, context: 16_384 },
      await stockedHome(),
    );
    const { answer, call, commandOf } = AGENTS[name];
    const ask = (served: string) =>
      run([
        ...commandOf(packages, home, settingsOf(name, served, 32_768)),
        'What is the capital of France?',
      ]);
    expect.soft(await ask(model)).toMatch(answer);

    // This model calls the tool, and its template has it go on to the answer only after the right result.
    const pieces = [
      `<tool_call>\n${JSON.stringify(call).replace(/":|,(?=")/g, '$& ')}\n</tool_call>`,
      '<|end|>',
      '<seen>',
      'It is done.',
    ];
    const seen = `{% for m in messages if m.role == 'tool' and m.content.split() | select('eq', '42') | list %}<seen>{% endfor %}`;
    const source = reciter(pieces, TEMPLATES.tagged + seen);
    const file = path.join(source, 'config.json');
    const config = {
      ...JSON.parse(fs.readFileSync(file, 'utf8')),
      max_position_embeddings: 16_384,
    };
    fs.writeFileSync(file, JSON.stringify(config));
    await host.call('add', { source, name, quantize: 'none' });
    expect((await ask(name)).trim()).toBe('It is done.');
  });
});
