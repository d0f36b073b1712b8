import fs from 'node:fs';
import path from 'node:path';
import { toBinary } from '@bufbuild/protobuf';
import { zipSync } from 'fflate';
import { TensorProtoSchema } from 'onnx-buf';
import { describe, expect, test } from 'vitest';
import { printable } from '../src/main/cli/terminal.ts';
import { inlineTensor } from '../src/main/models/nodes.ts';
import { decodeNpy } from '../src/main/models/tensor-files.ts';
import { encodeNpy } from '../src/shared/tensor-saving.ts';
import { numbersOf, tensorOf } from '../src/shared/tensor-values.ts';
import type { Tensor } from '../src/shared/tensor.ts';
import { failure, json, ON_LOOPBACK, serve, stagecoach } from './support/cli.ts';
import { folderWith, newFolder } from './support/folders.ts';
import { makeNode, onnx } from './support/graphs.ts';
import { tinyCheckpoint } from './support/tiny-checkpoint.ts';
import { tinyLlama } from './support/tiny-llama.ts';

const npy = (tensor: Tensor) => Buffer.concat(encodeNpy(tensor));
const A = tensorOf('a', 'int64', [2, 3], [1, 2, 3, 4, 5, 6]);
const B = tensorOf('b', 'int64', [], [10]);
const ints = ['int64', [2, 3]] as ['int64', number[]];
const columnMajor = npy(tensorOf('', 'int64', [2, 3], [1, 4, 2, 5, 3, 6]))
  .toString('latin1')
  .replace('False', 'True ');
const files = folderWith({
  'm.onnx': onnx({ a: ints, b: ['int64', []] }, { '../z': ints, '../Z': ints }, [
    makeNode('Sub', ['a', 'b'], ['../z']),
    makeNode('Neg', ['a'], ['../Z']),
  ]),
  'a.npy': npy(A),
  'b=.npy': npy(B),
  'fortran.npy': Buffer.from(columnMajor, 'latin1'),
  'float.npy': npy(tensorOf('', 'float32', [2, 3], [1, 2, 3, 4, 5, 6])),
  'cut.npy': npy(A).subarray(0, -1),
  'both.npz': zipSync({ 'b.npy': npy(B), 'a.npy': npy(A) }),
  'a.pb': toBinary(TensorProtoSchema, inlineTensor(A)),
  'a.json': [
    [1, 2, 3],
    [4, 5, 6],
  ],
  'b.json': '10',
  'both.json': { a: { shape: [2, 3], data: [1, 2, 3, 4, 5, 6] }, b: 10 },
  'half.json': [
    [1, 2, 3],
    [4, 5, 6.5],
  ],
});
const runWith = (inputs: string[], output = newFolder()) => [
  'run',
  path.join(files, 'm.onnx'),
  ...inputs.flatMap((input) => [
    '--input',
    input.replace(/^(\w+=(?!\.))?/, `$1${files}${path.sep}`),
  ]),
  '--output',
  output,
];

describe('run', () => {
  test.each([
    [['a.npy', 'b=.npy']],
    [['b=b.json', 'fortran.npy']],
    [['both.npz']],
    [['a.pb', 'b.json']],
    [['a.json', 'b.json']],
    [['both.json']],
  ])('reads %j, and writes each output inside the folder', async (inputs) => {
    const [home, output] = [newFolder(), path.join(newFolder(), 'new')];
    const { outputs, stages } = await json(home, ...runWith(inputs, output));
    expect(
      outputs.map(({ name, file }) => [
        name,
        path.dirname(file),
        numbersOf(decodeNpy('', fs.readFileSync(file))),
      ]),
    ).toEqual([
      ['../z', output, [-9, -8, -7, -6, -5, -4]],
      ['../Z', output, [-1, -2, -3, -4, -5, -6]],
    ]);
    expect(stages).toMatchObject([
      { device: 'cpu', provider: 'CPUExecutionProvider', layers: null, runs: 1 },
    ]);
    expect(fs.readdirSync(path.join(home, 'blobs'))).toEqual([]);
  });

  test.each([
    [['a.npy'], /input "b" is missing/],
    [['a.npy', 'b.json', 'b.json'], /too many inputs/],
    [['b.json', 'a.pb'], /holds the input "a", but stands in the place of "b"/],
    [['c=a.npy'], /no input "c"/],
    [['float.npy', 'b.json'], /"a" is float32\[2, 3\], not int64\[2, 3\]/],
    [['cut.npy', 'b.json'], /cut.npy.*truncated/],
    [['half.json', 'b.json'], /6.5 is not a value of int64/],
    [['absent.npy'], /absent.npy/],
  ])('refuses %j', async (inputs, message) => {
    expect((await failure(newFolder(), ...runWith(inputs))).message).toMatch(message);
  });
});

test('a model without a chat template is sent to complete, which streams its text', async () => {
  const home = newFolder();
  const source = folderWith({
    ...tinyCheckpoint(),
    'tokenizer_config.json': { eos_token: '<|end|>' },
  });
  const added = await json(home, 'add', source, '--name', 'base');
  expect(added).toMatchObject({ kind: 'language', tasks: ['text-generation'] });
  expect(await failure(home, 'chat', 'base', 'Hello')).toMatchObject({
    code: 'no_chat_template',
    remedy: expect.stringContaining('stagecoach complete'),
  });
  const words = ['complete', 'base', 'Hello', '--max-tokens', '9'];
  const answer = await json(home, ...words);
  // The tokenizer has a token for each byte, so no template has added any.
  expect(answer).toMatchObject({ prompt_tokens: 5, output_ids: { length: 9 } });
  expect((await stagecoach(home, words)).stdout).toBe(`${printable(answer.text)}\n`);
});

test('add, models, chat and remove work with no host running', async () => {
  const home = newFolder();
  await json(home, 'add', tinyLlama(), '--name', 'mine', '--quantize', 'none', '--private');
  expect(await json(home, 'models')).toMatchObject([
    { name: 'mine', kind: 'language', private: true, id: expect.stringMatching(/^[0-9a-f]{64}$/) },
  ]);
  const answer = await json(home, 'chat', 'mine', 'Hello', '--max-tokens', '9', '--stages', '2');
  expect(answer.route.map(({ layers }) => layers)).toEqual([
    [0, 3],
    [3, 6],
  ]);

  const { stdout } = await stagecoach(home, ['chat', 'mine', '--max-tokens', '9', '--json'], {
    input: 'Hello\nMore\n',
  });
  const [first, second] = JSON.parse(stdout);
  expect(first.output_ids).toEqual(answer.output_ids);
  expect(second.prompt_tokens).toBeGreaterThan(first.prompt_tokens + 9);
  await json(home, 'remove', 'mine');
  expect(await json(home, 'models')).toEqual([]);
});

test('a failure is one plain message on standard error', async () => {
  expect(await stagecoach(newFolder(), ['chat', 'ghost', 'Hi'])).toEqual({
    code: 1,
    stdout: '',
    stderr: 'There is no model "ghost". Add one with "stagecoach add".\n',
  });
});

test.each([
  [['dance'], 'invalid_request', /unknown command 'dance'/],
  [['serve', '--memory', 'lots'], 'invalid_setting', /"memory".*8GiB/],
  [['serve', '--host', '0.0.0.0'], 'invalid_setting', /beyond loopback/],
  [['config', 'set', 'colour', 'red'], 'invalid_setting', /no setting "colour"/],
  [['network', 'invite'], 'no_network', /no network/],
  [['network', 'join', 'nonsense'], 'invite_invalid', /not valid/],
])('%j fails as JSON', async (words, code, message) => {
  expect(await failure(newFolder(), ...words)).toEqual({
    code,
    message: expect.stringMatching(message),
    remedy: expect.any(String),
  });
});

test('settings are stored under their flags, and a damaged file is named and kept', async () => {
  const home = newFolder();
  await json(home, 'config', 'set', 'max-layers', '7');
  await json(home, 'config', 'set', 'peer', '127.0.0.1:1', '127.0.0.1:2');
  await json(home, 'config', 'set', 'worker', 'python');
  await json(home, 'config', 'set', 'worker-arg', '-u', 'w.py');
  expect(await json(home, 'config', 'get')).toMatchObject({
    max_layers: 7,
    peer: ['127.0.0.1:1', '127.0.0.1:2'],
    worker: 'python',
    worker_arg: ['-u', 'w.py'],
    port: 7878,
  });
  await json(home, 'config', 'set', 'max_layers', 'null');
  expect(await json(home, 'config', 'get', 'max_layers')).toBeNull();

  fs.writeFileSync(path.join(home, 'settings.json'), '{"memory": ');
  expect(await failure(home, 'config', 'set', 'threads', '2')).toMatchObject({
    code: 'config_unreadable',
    message: expect.stringMatching(/settings.json/),
  });
  expect(fs.readFileSync(path.join(home, 'settings.json'), 'utf8')).toBe('{"memory": ');
});

test('a home of a newer format is refused, and left as it is', async () => {
  const home = folderWith({ 'home.json': { version: 99 } });
  for (const words of ['status', 'serve', 'config get', 'config set worker python']) {
    expect(await failure(home, ...words.split(' '))).toMatchObject({
      code: 'home_too_new',
      message: expect.stringMatching(/format 99; .* up to \d/),
    });
  }
  expect(fs.readdirSync(home)).toEqual(['home.json']);
});

test('a key that was edited to a wrong length is named', async () => {
  const home = folderWith({ 'home.json': { version: 1, owner_token: 't', key_seed: 'abcd' } });
  expect((await failure(home, 'status')).message).toMatch(/home.json.*key_seed/s);
});

test('commands talk to the running host, and refuse flags that would change it', async () => {
  const home = newFolder();
  const host = await serve(home, '--memory', '2GiB');
  expect(host.peerAddress).toBeNull();
  expect(host.log()).toContain(`${host.url}/#token=`);
  await json(home, ...runWith(['both.npz']), '--memory', '2GiB');
  expect(await failure(home, ...runWith(['both.npz']), '--stages', '2')).toMatchObject({
    code: 'host_running',
    message: expect.stringMatching(/--stages/),
  });
  expect((await failure(home, 'serve')).code).toBe('host_running');
  await json(home, 'config', 'set', 'memory', '1GiB');
  expect(await json(home, 'status')).toMatchObject({
    url: host.url,
    memory: { capacity_bytes: 2 ** 30 },
  });
});

test('a host with a wrong invite says so, and both go on serving', async () => {
  const [homeA, homeB, elsewhere] = [newFolder(), newFolder(), newFolder()];
  await json(homeA, 'network', 'create');
  await json(homeB, 'network', 'join', (await json(elsewhere, 'network', 'create')).invite);
  const a = await serve(homeA, ...ON_LOOPBACK);
  const b = await serve(homeB, ...ON_LOOPBACK, '--peer', a.peerAddress);
  await expect.poll(b.log).toMatch(/refused this PC/);
  expect(await json(homeB, 'status')).toMatchObject({
    peers: [],
    network: { problems: [{ code: 'invite_refused' }] },
  });
  expect((await json(homeA, 'status')).peers).toEqual([]);

  await json(homeB, 'network', 'leave');
  expect(
    await json(homeB, 'network', 'join', (await json(homeA, 'network', 'invite')).invite),
  ).toMatchObject({ peers_online: 1 });
});

test('a folder with files of its own in tmp is no home, and they are left alone', async () => {
  const folder = folderWith({ 'tmp/thesis.txt': 'mine' });
  expect((await failure(folder, 'models')).code).toBe('home_in_use');
  expect(fs.readFileSync(path.join(folder, 'tmp/thesis.txt'), 'utf8')).toBe('mine');
});

test('without its list of models, a home keeps their files until the list is back', async () => {
  const home = newFolder();
  await json(home, 'add', path.join(files, 'm.onnx'));
  fs.renameSync(path.join(home, 'models.json'), path.join(home, 'away.json'));
  expect((await failure(home, 'models')).message).toMatch(/models.json is missing/);
  fs.renameSync(path.join(home, 'away.json'), path.join(home, 'models.json'));
  expect(await json(home, 'models')).toMatchObject([{ name: 'm' }]);
});
