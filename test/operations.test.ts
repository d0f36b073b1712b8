import fs from 'node:fs';
import Fastify from 'fastify';
import { afterAll, describe, expect, test } from 'vitest';
import { z } from 'zod';
import { checkAccess } from '../src/main/api/access.ts';
import { OpenApi } from '../src/main/api/openapi.ts';
import { traceEvents } from '../src/main/host/trace-events.ts';
import { json, ON_LOOPBACK, serve } from './support/cli.ts';
import { newFolder, SAMPLE } from './support/folders.ts';
import { openHost, startHost } from './support/host.ts';
import { tinyLlama } from './support/tiny-llama.ts';

const APP = 'http://localhost:3000';
const { call, post, url, home, close } = await startHost({
  allow_origin: ['HTTP://LocalHost:3000/'],
  shard: 'tiny:0-0',
  parallel: 1,
});
afterAll(close);
await call('add', { source: tinyLlama(), quantize: 'none' });
await call('add', { source: SAMPLE });

const get = async (route: string) => (await fetch(url + route)).json();
const request = { model: 'tiny', prompt: 'Hello', max_tokens: 4, ignore_eos: true };

describe('web pages of another origin', () => {
  const ask = (origin: string, route = '/v1/completions', base = url) =>
    fetch(base + route, {
      method: 'OPTIONS',
      headers: { origin, 'access-control-request-headers': 'authorization,x-stainless-os' },
    });
  const verdict = ({ status, headers }: Response) => [
    status,
    headers.get('access-control-allow-origin'),
  ];

  test('that is allowed can read answers, streams and errors', async () => {
    const preflight = await ask(APP);
    expect(verdict(preflight)).toEqual([204, APP]);
    expect(preflight.headers.get('access-control-allow-headers')).toBe(
      'authorization,x-stainless-os',
    );
    for (const [change, status] of [
      [{}, 200],
      [{ stream: true }, 200],
      [{ model: 'x' }, 404],
    ] as const) {
      const response = await post(
        '/v1/completions',
        { ...request, ...change },
        { headers: { origin: APP } },
      );
      await response.text();
      expect(verdict(response)).toEqual([status, APP]);
    }
  });

  test.each(['http://localhost:3001', 'https://localhost:3000', 'null'])(
    'such as %s are refused',
    async (origin) => {
      expect(verdict(await ask(origin))).toEqual([403, null]);
      expect(verdict(await post('/v1/completions', request, { headers: { origin } }))).toEqual([
        403,
        null,
      ]);
    },
  );

  test("never reach the owner's routes", async () => {
    expect(verdict(await post('/owner/status', {}, { headers: { origin: APP } }))).toEqual([
      403,
      null,
    ]);
  });

  test('follow the setting at once, which takes only origins', async () => {
    const host = await openHost();
    expect(verdict(await ask(APP, '/health', host.url))).toEqual([403, null]);
    await host.call('config_set', { key: 'allow_origin', value: ['*'] });
    expect(verdict(await ask(APP, '/health', host.url))).toEqual([204, APP]);
    for (const origin of ['localhost:3000', `${APP}/chat`])
      await expect(
        host.call('config_set', { key: 'allow_origin', value: [origin] }),
      ).rejects.toThrow('expected an origin');
  });
});

test('beyond loopback an allowed origin needs the key, but for its preflight', () => {
  const rules = {
    ownerToken: 'own',
    apiKey: () => 'key',
    isLocal: false,
    allowedOrigins: () => [APP],
  };
  const headers = { host: 'pc.example:7878', origin: APP };
  for (const authorization of [undefined, 'Bearer ke', 'Bearer keys', 'key'])
    expect(() => checkAccess(rules, 'client', { ...headers, authorization })).toThrow('API key');
  expect(() =>
    checkAccess(rules, 'client', { ...headers, authorization: 'Bearer key' }),
  ).not.toThrow();
  expect(() => checkAccess(rules, 'preflight', headers)).not.toThrow();
  expect(() => checkAccess({ ...rules, apiKey: () => null }, 'client', headers)).toThrow('API key');
});

test('a body beyond the limit gets a 413 that states it', async () => {
  const body = { prompt: 'x'.repeat(8 * 2 ** 20) };
  const response = await post('/v1/completions', body);
  expect([response.status, (await response.json()).error.message]).toEqual([
    413,
    expect.stringMatching(/8(\.0)? MiB/),
  ]);
  for (const route of ['/forward', '/v1/infer', '/v2/models/find-edges/infer'])
    expect((await post(route, body)).status).toBe(400);
});

// Windows can't stop a process.
test.skipIf(process.platform === 'win32')(
  '/server_info and /metrics show what runs, waits and has been served',
  async () => {
    const host = await openHost({ parallel: 1 });
    const model = 'a "b" \\ é/c';
    await host.call('add', { source: tinyLlama(), quantize: 'none', name: model });
    const info = async () => (await fetch(`${host.url}/server_info`)).json();
    const metrics = async () => (await (await fetch(`${host.url}/metrics`)).text()).split('\n');
    await (await host.post('/v1/completions', { ...request, model, logprobs: 0 })).json();
    await (await host.post('/v1/completions', { ...request, model: 'other' })).json();
    expect((await (await fetch(`${host.url}/v1/models/${encodeURI(model)}`)).json()).id).toBe(
      model,
    );

    // A stopped worker holds the first request in its slot, and so the second in the queue.
    const [{ pid }] = (await host.status()).stages;
    const leaving = new AbortController();
    process.kill(pid, 'SIGSTOP');
    try {
      for (let count = 0; count < 2; count++)
        host.post('/generate', { ...request, model }, { signal: leaving.signal }).catch(() => {});
      await expect.poll(info, { timeout: 30_000 }).toMatchObject({
        server_type: 'stagecoach',
        model_path: model,
        active_requests: 2,
        scheduler_info: {
          waiting_requests: 1,
          active_sequences: 1,
          routes: [{ model, stages: [{ layers: [0, 6] }] }],
        },
      });
      leaving.abort();
      await expect.poll(info, { timeout: 30_000 }).toMatchObject({ active_requests: 0 });
    } finally {
      process.kill(pid, 'SIGCONT');
    }
    const label = 'model="a \\"b\\" \\\\ é/c"';
    expect(await metrics()).toEqual(
      expect.arrayContaining([
        'stagecoach_http_requests_total{route="/v1/completions",status="200"} 1',
        'stagecoach_http_requests_total{route="/v1/completions",status="404"} 1',
        'stagecoach_http_requests_total{route="/generate",status="499"} 2',
        `stagecoach_prompt_tokens_total{${label}} 5`,
        `stagecoach_generated_tokens_total{${label}} 4`,
        `stagecoach_time_to_first_token_seconds_count{${label}} 1`,
        `stagecoach_stage_runs_total{${label},stage="embedding, layers 0–5, head",device="cpu",peer="",lent="false"} 4`,
        `stagecoach_memory_reserved_bytes ${(await host.status()).memory.reserved_bytes}`,
      ]),
    );
  },
);

describe('a profile', () => {
  test("has each stage's compute and each hop, also on a peer", async () => {
    const host = await openHost({ max_layers: 0, name: 'asker', speculation: false });
    await host.call('add', { source: tinyLlama(), quantize: 'none', private: false });
    const peerHome = newFolder();
    await json(peerHome, 'network', 'join', (await host.call('network_create', {})).invite);
    const peer = host.host.network.status()!.address!;
    await serve(
      peerHome,
      ...ON_LOOPBACK,
      '--contribute',
      'always',
      '--name',
      'lender',
      '--peer',
      peer,
    );
    await expect.poll(host.lenders, { timeout: 60_000 }).toHaveLength(1);
    await host.greedy('tiny', [1, 2], 2);

    expect(await (await fetch(`${host.url}/start_profile`, { method: 'POST' })).json()).toEqual({
      status: 'ok',
    });
    await (await host.post('/v1/completions', request)).json();
    const { trace_path: file } = await (await host.post('/stop_profile', {})).json();
    const text = fs.readFileSync(file, 'utf8');
    const events = JSON.parse(text).traceEvents;
    const named = (name: string) => events.filter((event) => event.name === name);
    const hostOf = ({ pid }) => named('process_name').find((event) => event.pid === pid).args.name;
    const onPeer = named('compute layers 0–5');
    expect(onPeer.map((event) => [hostOf(event), event.args.tokens])).toEqual(
      [5, 1, 1, 1].map((tokens) => ['lender (peer)', tokens]),
    );
    expect(onPeer.map(({ args }) => typeof args.reported_ms)).toEqual(Array(4).fill('number'));
    for (const hop of ['hop to peer', 'hop from peer'])
      expect(named(hop).map(({ args }) => args.bytes)).toEqual([1280, 256, 256, 256]);
    const here = events.filter(({ cat, args }) => cat === 'compute' && args.peer === null);
    expect(here.map(hostOf)).toEqual(Array(8).fill('asker'));
    expect(named('POST /v1/completions').map(({ ph }) => ph)).toEqual(['b', 'e']);
    expect(text).not.toContain(request.prompt);
  });

  test('counts the wait behind another run as neither hop nor compute', () => {
    const site = { model: 'm', stage: 's', device: 'cpu', peer: null } as const;
    const run = { site, sequences: 1, tokens: 1, sentBytes: 0, answerBytes: 0 };
    const runs = [
      { ...run, sentMs: 100, answeredMs: 110, computeMs: 6 },
      { ...run, sentMs: 101, answeredMs: 120, computeMs: 8 },
      { ...run, sentMs: 130, answeredMs: 135, computeMs: null },
    ];
    const events = [...traceEvents({ startMs: 100, runs, requests: [], dropped: 0 }, 'pc')];
    expect(
      events.filter(({ ph }) => ph === 'X').map(({ ts, dur }) => [ts / 1000, dur / 1000]),
    ).toEqual([
      ...[
        [0, 2],
        [2, 6],
        [8, 2],
      ],
      ...[
        [10, 1],
        [11, 8],
        [19, 1],
      ],
      ...[
        [30, 0],
        [30, 5],
        [35, 0],
      ],
    ]);
  });

  test("that can't be written goes on, and one that is not running can't be stopped", async () => {
    await post('/start_profile', {});
    fs.writeFileSync(home.path('traces'), '');
    expect((await post('/stop_profile', {})).status).toBe(500);
    fs.rmSync(home.path('traces'));
    expect((await post('/stop_profile', {})).status).toBe(200);
    expect((await post('/stop_profile', {})).status).toBe(400);
  });
});

test('the list of models says what each can do, and starts with one that generates text', async () => {
  const { data } = await get('/v1/models');
  expect(data.map(({ kind, tasks }) => [kind, tasks])).toEqual([
    ['language', ['text-generation']],
    ['stage_graph', []],
  ]);
});

describe('the OpenAPI document', async () => {
  const { paths, components } = await get('/openapi.json');
  // Zod follows references only into $defs, and throws on one that leads nowhere.
  const schemaIn = ({ content }) => {
    const text = JSON.stringify({
      ...content['application/json'].schema,
      $defs: components.schemas,
    });
    return z.fromJSONSchema(JSON.parse(text.replaceAll('#/components/schemas/', '#/$defs/')));
  };

  test("describes the routes for clients, and none of the owner's", () => {
    expect(Object.keys(paths)).toEqual(
      expect.arrayContaining(['/v1/models/{name}', '/v2/models/{name}/infer', '/forward']),
    );
    expect(Object.keys(paths).filter((path) => /^\/owner|\*/.test(path))).toEqual([]);
    expect(paths['/forward'].post.responses[200].headers).toMatchObject({
      'X-Meshnet-Wire': { required: true },
      'X-Meshnet-Encoding': { required: false },
    });
  });

  test('a route for clients cannot be added without a description', () => {
    const app = Fastify();
    new OpenApi().watch(app, 'Text');
    expect(() => app.get('/new', () => null)).toThrow('/new is not documented');
  });

  const messages = [{ role: 'user', content: 'Hi' }];
  test.each<[string, object?]>([
    ['/readiness'],
    ['/server_info'],
    ['/v1/models'],
    ['/v1/chat/completions', { messages, max_tokens: 2, logprobs: true }],
    ['/v1/completions', request],
    ['/generate', request],
    ['/v1/infer', { messages }],
  ])('fits the request and the reply of %s', async (path, body) => {
    const { requestBody, responses } = paths[path][body ? 'post' : 'get'];
    const reply = body ? await (await post(path, body)).json() : await get(path);
    expect(schemaIn(responses[200]).safeParse(reply).error).toBeUndefined();
    expect(schemaIn(responses[200]).safeParse({}).success).toBe(false);
    if (body) expect(schemaIn(requestBody).safeParse(body).error).toBeUndefined();
  });

  test('refuses what the server refuses, and fits its error', async () => {
    const { requestBody, responses } = paths['/v1/completions'].post;
    const body = { ...request, top_p: 2 };
    expect(schemaIn(requestBody).safeParse(body).success).toBe(false);
    const reply = await (await post('/v1/completions', body)).json();
    expect(schemaIn(responses.default).parse(reply)).toMatchObject({ error: { param: 'top_p' } });
  });
});
