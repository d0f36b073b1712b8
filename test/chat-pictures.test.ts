// Pictures in a chat, as a client and the window's host meet them. full/vision.test.ts has the maths.
import fs from 'node:fs';
import { afterAll, expect, test, vi } from 'vitest';
import { MIB } from '../src/shared/sizes.ts';
import { stagecoach } from './support/cli.ts';
import { folderWith } from './support/folders.ts';
import { startHost } from './support/host.ts';
import { eventually } from './support/network.ts';
import { askAbout, pictureOf, tinySeer } from './support/picture-chats.ts';
import { plainPicture, quarters } from './support/pictures.ts';

const host = await startHost();
afterAll(() => host.close());
const { call } = host;
await call('add', { source: tinySeer() });
const [RED, QUARTERS, LARGE, THIN] = await Promise.all(
  [
    plainPicture('red', 80, 40),
    quarters(),
    plainPicture('red', 800, 800),
    plainPicture('red', 402, 2),
  ].map((one) => one.png().toBuffer()),
);
const linkTo = (url: string) => ({ type: 'image_url', image_url: { url } });

test('the tower loads with the first picture, whose tokens count, and looks at each picture once', async () => {
  const text = await askAbout(host, [['What?']]);
  expect((await host.status()).stages).toHaveLength(1);
  const looks = vi.spyOn(host.host.engine, 'encode');
  const red = await askAbout(host, [[pictureOf(RED), 'What?']]);
  expect(red.promptTokens).toBe(text.promptTokens + 10 * 5 + 2);
  expect((await host.status()).stages.map(({ name }) => name)).toContain('encoder');

  const later = await askAbout(host, [[pictureOf(RED), 'What?'], ['Red.'], ['Sure?']]);
  expect(later.cachedTokens).toBeGreaterThan(50);
  expect(looks).toHaveBeenCalledTimes(1);
  const other = await askAbout(host, [[pictureOf(QUARTERS), 'What?']]);
  expect(other.cachedTokens).toBeLessThan(10);
  expect(other.logprobs).not.toEqual(red.logprobs);

  const stranger = await askAbout(host, [[pictureOf(RED), 'What?']], { user: 'another' });
  expect(stranger).toMatchObject({ cachedTokens: 0, tokens: red.tokens });
  expect(looks).toHaveBeenCalledTimes(3);
  expect((await askAbout(host, [['What?']])).tokens).toEqual(text.tokens);
  const small = await askAbout(host, [[pictureOf(LARGE, 'low'), 'What?']]);
  expect(small.promptTokens).toBe(text.promptTokens + 256 + 2);
});

test("a picture's own tokens in a text stay text", async () => {
  const marks = '<|vision_start|><|image_pad|><|vision_end|>';
  const [plain, marked] = [
    await askAbout(host, [[pictureOf(RED), 'a']]),
    await askAbout(host, [[pictureOf(RED), `a${marks}`]]),
  ];
  expect(marked.promptTokens).toBe(plain.promptTokens + marks.length);
});

test.each([
  ['an address', [linkTo(`${host.url}/a.png`)], 400, /fetches no URL/],
  ['a path', [linkTo('a.png')], 400, /opens no file/],
  ['what is not base64', [linkTo('data:image/png;base64,???')], 400, /not base64/],
  [
    'what is no picture',
    [pictureOf(RED), pictureOf(Buffer.from('Hello'))],
    400,
    /Picture 2 of message 1/,
  ],
  ['half a picture', [pictureOf(LARGE.subarray(0, 2000), 'low')], 400, /Picture 1 of message 1/],
  ['a strip', [pictureOf(THIN)], 413, /200 times/],
  ['an unknown detail', [pictureOf(RED, 'fine')], 400, /"detail"/],
  ['too many', Array(65).fill(pictureOf(RED)), 400, /the limit is 64/],
  ['more than the context holds', [pictureOf(LARGE)], 400, /context/],
  ['a long text beside it', [pictureOf(RED), 'a'.repeat(8 * MIB)], 413, /Beside its pictures/],
])('%s is refused with the reason', async (_, parts, status, reason) => {
  expect(await askAbout(host, [parts])).toMatchObject({
    status,
    error: { message: expect.stringMatching(reason) },
  });
});

test('a model whose tower lacks a tensor is added for text, says so, and refuses pictures', async () => {
  const source = tinySeer((weights) => delete weights['model.visual.merger.norm.bias']);
  await call('add', { source, name: 'blind' });
  expect((await host.host.store.model('blind')).manifest.notes.join()).toMatch(
    /takes no pictures.*lacks/,
  );
  const { data } = await (await fetch(`${host.url}/v1/models`)).json();
  const seeing = data.filter(({ tasks }) => tasks.includes('image-text-to-text'));
  expect(seeing.map(({ id }) => id)).toEqual(['tiny']);
  expect(await askAbout(host, [[pictureOf(RED)]], { model: 'blind' })).toMatchObject({
    status: 400,
    error: { message: expect.stringContaining('takes only text') },
  });
});

test('a chat keeps its pictures for later questions and further answers, and deletes them', async () => {
  const answers = vi.spyOn(host.host.generator, 'answer');
  const pictures = [{ name: 'red.png', bytes: RED }];
  const chat = { options: { max_tokens: 2 } };
  const { id } = await call('conversation_ask', { chat, model: 'tiny', question: '', pictures });
  const answered = async (count: number) => {
    await eventually(() => answers.mock.settledResults[count - 1]?.type).toBe('fulfilled');
    await call('conversation_stop', { id });
    expect(JSON.stringify(answers.mock.lastCall![0])).toContain(RED.toString('base64'));
  };
  await answered(1);
  await call('conversation_ask_again', { id, model: 'tiny', turn: 0 });
  await answered(2);
  await call('conversation_ask', { chat: id, model: 'tiny', question: 'Sure?' });
  await answered(3);
  const { title, turns } = await call('conversation_open', { id });
  expect(title).toBe('red.png');
  const { bytes } = await call('conversation_picture', { id, hash: turns[0].pictures![0].hash });
  expect(RED.equals(bytes)).toBe(true);
  await call('conversation_delete', { id });
  expect(fs.readdirSync(host.home.path('conversations'))).toEqual([]);
});

test('a chat in a terminal goes on after a picture that is refused', async () => {
  const folder = folderWith({ 'notes.png': 'Hello', 'red.png': RED });
  const { code, stdout, stderr } = await stagecoach(
    host.home.folder,
    ['chat', 'tiny', '--max-tokens', '2', '--json'],
    {
      input: `/image ${folder}/notes.png\nWhat?\n/image "${folder}/red.png"\nWhat?\n`,
      env: { NODE_OPTIONS: '--import=data:text/javascript,process.stdin.isTTY=true' },
    },
  );
  expect(stderr).toContain("Picture 1 of message 1 can't be used");
  expect(code).toBe(0);
  const { promptTokens } = await askAbout(host, [[pictureOf(RED), 'What?']]);
  expect(JSON.parse(stdout)).toMatchObject([{ prompt_tokens: promptTokens }]);
});
