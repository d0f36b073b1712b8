// Makes the fixture of today's home format, after `npm run build`:
//   npx tsx test/support/make-home.ts test/fixtures/home-N
// A fixture that has been released is never made again: it stands for the homes that people have.
import assert from 'node:assert';
import fs from 'node:fs';
import os from 'node:os';
import path from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { serveHttp } from '../../src/main/api/server.ts';
import { Home } from '../../src/main/home/home.ts';
import { Host } from '../../src/main/host.ts';
import type { Settings } from '../../src/shared/settings.ts';
import { dense, X } from './graphs.ts';
import { tinyCheckpoint } from './tiny-checkpoint.ts';

const MIN_LEAD = 0.01;
const SMALL = {
  hidden_size: 32,
  intermediate_size: 64,
  num_attention_heads: 2,
  num_key_value_heads: 1,
  num_hidden_layers: 2,
  max_position_embeddings: 128,
};
/** Of the PC that makes it, or of one run. */
const LEFT_OUT = ['host.lock', 'reserve', 'checked.json', 'devices.json', 'tmp'];

const target = path.resolve(process.argv[2]);
assert(!fs.existsSync(target), `${target} exists.`);
const scratch = fs.mkdtempSync(path.join(os.tmpdir(), 'stagecoach-'));

function source(name: string, files: Record<string, Uint8Array | object>) {
  const folder = path.join(scratch, name);
  fs.mkdirSync(folder);
  for (const [file, content] of Object.entries(files)) {
    const bytes = content instanceof Uint8Array ? content : JSON.stringify(content);
    fs.writeFileSync(path.join(folder, file), bytes);
  }
  return folder;
}

function open(name: string, more: Partial<Settings> = {}) {
  const home = new Home(path.join(scratch, `home-${name}`));
  const flags = {
    name,
    port: 0,
    discovery: 'off',
    peer_host: '127.0.0.1',
    peer_port: 0,
    ...more,
  } as const;
  return Host.open({ home, unlock: home.tryLock()!, flags, reach: 'listen', log: () => {} });
}

const host = await open('study');
const { call, home } = host;
const settings = {
  name: 'study',
  discovery: 'off',
  contribute: 'always',
  threads: 1,
  context: 96,
  memory: '2GiB',
};
for (const [key, value] of Object.entries(settings)) await call('config_set', { key, value });
await call('add_sample', {});
await call('share', { model: 'find-edges', private: true });
await call('pin', { model: 'find-edges', stage: 'grey', device: 'cpu' });
await call('add', {
  source: source('tiny', tinyCheckpoint({ config: SMALL })),
  quantize: 'none',
  private: false,
});
await call('load', { model: 'tiny', keep: true });

const server = await serveHttp(host);
const question = 'Hello?';
const request = {
  model: 'tiny',
  messages: [{ role: 'user', content: question }],
  max_tokens: 8,
  temperature: 0,
};
const reply = await fetch(`${server.url}/v1/chat/completions`, {
  method: 'POST',
  body: JSON.stringify({ ...request, logprobs: true, top_logprobs: 2 }),
});
const [choice] = (await reply.json()).choices;
for (const {
  top_logprobs: [best, second],
} of choice.logprobs.content)
  assert(best.logprob - second.logprob > MIN_LEAD, 'Another token is nearly as likely.');
await server.close();
const { id: chatId } = await call('conversation_ask', {
  chat: { options: { temperature: 0, max_tokens: 8 } },
  model: 'tiny',
  question,
});
while ((await call('conversation_view', { id: chatId })).answering) await sleep(50);

// A member without memory: this host runs its model for it, and then uses that itself.
const { invite } = await call('network_create', { discovery: 'off' });
const member = await open('attic', {
  peer: [host.network.status()!.address!],
  memory: '1m',
  contribute: 'never',
});
await member.call('add', { source: source('dense', { 'dense.onnx': dense() }), private: false });
await member.call('network_join', { invite });
await member.call('run', { model: 'dense', inputs: [X] });
await call('load', { model: 'dense' });
await call('config_set', { key: 'contribute', value: 'never' });
await call('pause', { minutes: 1 });
const expected = { id: host.network.id, request, output_ids: choice.output_ids };
await host.close();
await member.close();

// A test that opens the home must not dial a port that was free today.
const network = JSON.parse(fs.readFileSync(home.path('network.json'), 'utf8'));
for (const holder of [network, ...network.members]) holder.addresses = [];
home.write('network.json', network);
for (const name of LEFT_OUT) fs.rmSync(home.path(name), { recursive: true, force: true });
fs.cpSync(home.folder, path.join(target, 'home'), { recursive: true });
fs.writeFileSync(path.join(target, 'expected.json'), `${JSON.stringify(expected, null, 2)}\n`);
fs.rmSync(scratch, { recursive: true });
