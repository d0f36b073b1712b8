import { once } from 'node:events';
import http from 'node:http';
import type { AddressInfo } from 'node:net';
import { text } from 'node:stream/consumers';
import { describe, expect, onTestFinished, test } from 'vitest';
import { figuresOf } from '../../src/main/cli/query/measure.ts';
import { baseUrlOf } from '../../src/main/cli/query/server.ts';
import { failure, json, stagecoach } from '../support/cli.ts';
import { newFolder, SAMPLE } from '../support/folders.ts';
import { openHost } from '../support/host.ts';
import { tinyLlama } from '../support/tiny-llama.ts';

const home = newFolder();
const query = (url: string, ...flags: string[]) =>
  json(home, 'query', '--url', url, 'Hi', ...flags);
const refusal = (url: string, ...flags: string[]) =>
  failure(home, 'query', '--url', url, 'Hi', ...flags);

type Answer = (response: http.ServerResponse) => unknown;
const whole =
  (status: number, body: unknown): Answer =>
  (response) =>
    response.writeHead(status).end(typeof body === 'string' ? body : JSON.stringify(body));
const event = (data: object) => `data: ${JSON.stringify(data)}\n\n`;
const STREAM = { 'content-type': 'text/event-stream' };
const stream =
  (...events: string[]): Answer =>
  (response) =>
    response.writeHead(200, STREAM).end(events.join(''));
const [ONE, TWO] = ['one', ' twö'].map((piece) => event({ choices: [{ text: piece }] }));
const CHAT = event({ choices: [{ delta: { content: 'chat' }, finish_reason: 'stop' }] });
const DONE = 'data: [DONE]\n\n';

/** Another maker's server, on loopback, until the test ends. */
async function otherServer(completions: Answer, chat: Answer = whole(404, 'Not Found')) {
  const answers: Record<string, Answer> = {
    '/v1/models': whole(200, { data: [{ id: 'first' }, { id: 'second' }] }),
    '/v1/completions': completions,
    '/v1/chat/completions': chat,
  };
  const asked: { route: string; body: unknown; key?: string }[] = [];
  const server = http.createServer(async (request, response) => {
    const body = await text(request);
    if (body)
      asked.push({
        route: request.url!,
        body: JSON.parse(body),
        key: request.headers.authorization,
      });
    answers[request.url!](response);
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  const close = () => void server.close().closeAllConnections();
  onTestFinished(close);
  return { url: `127.0.0.1:${(server.address() as AddressInfo).port}`, asked, close };
}

test("against Stagecoach it gives the server's own answer and counts, on either route", async () => {
  const { url, call } = await openHost();
  await call('add', { source: SAMPLE });
  await call('add', { source: tinyLlama(), quantize: 'none' });
  for (const [flags, input] of [
    [[], { prompt: 'Hi' }],
    [['--chat-first'], { messages: [{ role: 'user', content: 'Hi' }] }],
  ] as const) {
    const expected = await call('chat', { ...input, max_tokens: 12 });
    expect(await query(url.replace('http://', ''), '--max-tokens', '12', ...flags)).toMatchObject({
      text: expected.text,
      model: 'tiny',
      prompt_tokens: expected.prompt_tokens,
      output_tokens: expected.output_ids.length,
      ttft_ms: expect.any(Number),
      tpot_ms_per_token: expect.any(Number),
    });
  }
  expect((await refusal(url, '--model', 'other')).message).toContain('There is no model "other"');
  await call('add', {
    source: tinyLlama({ 'tokenizer_config.json': {}, 'chat_template.jinja': '' }),
    name: 'base',
  });
  expect((await query(url, '--model', 'base', '--chat-first', '--max-tokens', '2')).url).toBe(
    `${url}/v1/completions`,
  );
});

test('the figures follow from the times', () => {
  const times = { startMs: 1000, arrivalsMs: [1200, 1300, 1500], endMs: 1500 };
  expect(figuresOf(times, { prompt_tokens: 9, completion_tokens: 4 })).toEqual({
    prompt_tokens: 9,
    output_tokens: 4,
    ttft_ms: 200,
    tpot_ms_per_token: 100,
    total_latency_ms: 500,
    throughput_tokens_per_s: 8,
  });
  expect(figuresOf({ ...times, arrivalsMs: [1200] }, null)).toMatchObject({
    prompt_tokens: null,
    output_tokens: 1,
    tpot_ms_per_token: null,
  });
});

test.each([
  ['localhost:8000', 'http://localhost:8000/v1'],
  ['[::1]:8000/', 'http://[::1]:8000/v1'],
  ['https://pc.example/v1/', 'https://pc.example/v1'],
  ['pc.example/api/v2/chat/completions', 'http://pc.example/api/v2'],
])('%s is completed to %s', (typed, expected) => expect(baseUrlOf(typed)).toBe(expected));

describe('against other servers', () => {
  test('it sends its flags, and prints the answer and then the figures', async () => {
    const { url, asked } = await otherServer(async (response) => {
      response.writeHead(200, STREAM);
      // Byte by byte, with a comment and Windows' line ends.
      for (const byte of Buffer.from(`: ping\n\n${ONE}${TWO}${DONE}`.replaceAll('\n', '\r\n')))
        await new Promise((resolve) => response.write(Buffer.of(byte), resolve));
    });
    const { stdout } = await stagecoach(home, [
      'query',
      '--url',
      url,
      '--max-tokens',
      '5',
      '--api-key',
      'k',
      'Hi',
    ]);
    expect(stdout).toMatch(
      /^one twö\n\nmodel +first\nprompt_tokens +unknown\noutput_tokens +2\nttft_ms +\d/,
    );
    expect(asked).toMatchObject([
      { key: 'Bearer k', body: { model: 'first', prompt: 'Hi', max_tokens: 5, stream: true } },
    ]);
  });

  test('chat follows completions, unless --completions is given', async () => {
    const { url } = await otherServer(whole(404, 'Not Found'), stream(CHAT));
    expect((await query(url)).text).toBe('chat');
    expect((await refusal(url, '--completions')).message).toContain('HTTP 404: Not Found');
  });

  test('with --chat-first, completions follow a missing template and nothing else', async () => {
    const error = { message: 'The tokenizer defines no chat template.' };
    for (const chat of [whole(400, { error }), stream(event({ error }))])
      expect(
        (await query((await otherServer(stream(ONE, DONE), chat)).url, '--chat-first')).text,
      ).toBe('one');
    const { url } = await otherServer(stream(ONE, DONE), whole(500, 'No memory'));
    expect((await refusal(url, '--chat-first')).message).toContain('No memory');
  });

  test('a reply that is not streamed counts too', async () => {
    const reply = {
      choices: [{ text: 'all', finish_reason: 'stop' }],
      usage: { completion_tokens: 3 },
    };
    const { url } = await otherServer(whole(200, reply));
    expect(await query(url)).toMatchObject({
      text: 'all',
      output_tokens: 3,
      tpot_ms_per_token: null,
    });
  });

  test.each<[string, Answer]>([
    ['a nested message', whole(400, { error: { message: 'No oats', type: 'x' } })],
    ['a string', whole(500, { error: 'No oats' })],
    ['a flat object', whole(400, { object: 'error', message: 'No oats' })],
    ['a detail', whole(400, { detail: 'No oats' })],
    ['a list of details', whole(422, { detail: [{ msg: 'No oats' }] })],
    ['plain text', whole(503, 'No oats\n')],
    ['a web page', whole(502, '<html><h1>No oats</h1></html>')],
    ['JSON with status 200', whole(200, { error: 'No oats' })],
    ['data in the stream', stream(ONE, event({ error: { message: 'No oats' } }), DONE)],
    ['a named event', stream(ONE, 'event: error\ndata: No oats\n\n')],
    ['an error field', stream('error: {"message": "No oats"}\n\n', DONE)],
  ])("an error as %s is shown in the server's words", async (_form, answer) => {
    expect((await refusal((await otherServer(answer)).url)).message).toMatch(/: No oats$/m);
  });

  test.each<[string, Answer]>([
    ['ends early', stream(ONE, TWO)],
    ['ends within an event', stream(ONE, TWO.slice(0, 20))],
    ['is empty', stream()],
    ['is aborted', stream(ONE, event({ choices: [{ finish_reason: 'abort' }] }), DONE)],
    [
      'loses its connection',
      (response) => response.writeHead(200, STREAM).write(ONE, () => response.destroy()),
    ],
  ])('a stream that %s is an error, and is not asked for again', async (_how, answer) => {
    const { url, asked } = await otherServer(answer, stream(CHAT));
    expect([(await refusal(url)).code, asked.length]).toEqual(['stream_cut', 1]);
  });

  test('a wrong key, a silent server and a stopped one each say so', async () => {
    expect((await refusal((await otherServer(whole(401, 'Who?'))).url)).remedy).toContain(
      '--api-key',
    );
    const { url, close } = await otherServer((response) =>
      response.writeHead(200, STREAM).write(ONE),
    );
    expect((await refusal(url, '--timeout', '0.5')).code).toBe('timed_out');
    close();
    expect((await refusal(url)).code).toBe('host_unreachable');
  });
});
