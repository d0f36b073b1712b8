import fs from 'node:fs';
import { onTestFinished } from 'vitest';
import { serveHttp } from '../../src/main/api/server.ts';
import { Home } from '../../src/main/home/home.ts';
import { Host, type HostOptions } from '../../src/main/host.ts';
import type { Settings } from '../../src/shared/settings.ts';
import { newFolder } from './folders.ts';
import { fakePc } from './pc.ts';
import { tinyLlama } from './tiny-llama.ts';

const ON_LOOPBACK = { port: 0, discovery: 'off', peer_host: '127.0.0.1', peer_port: 0 } as const;

/** A real host in this process, with real workers. The caller closes it. */
export async function startHost(flags: Partial<Settings> = {}, options: Partial<HostOptions> = {}) {
  const home = options.home ?? new Home(newFolder());
  const unlock = home.tryLock()!;
  const pc = fakePc();
  const host = await Host.open({
    home,
    unlock,
    flags: { ...ON_LOOPBACK, spot_check: 0, ...flags },
    reach: 'listen',
    log: () => {},
    sensors: pc.sensors,
    ...options,
  });
  const server = await serveHttp(host);
  const post = (route: string, body: unknown, init: RequestInit = {}) =>
    fetch(server.url + route, { method: 'POST', body: JSON.stringify(body), ...init });
  return {
    host,
    home,
    /** What the host's sensors see. */
    pc,
    url: server.url,
    call: host.call,
    post,
    status: () => host.call('status', {}),
    /** The peers that lend now. */
    lenders: async () => (await host.network.survey()).filter(({ advert }) => advert.contributing),
    /** The greedy tokens that follow a prompt. */
    async greedy(model: string, promptIds: number[], count: number) {
      const body = {
        model,
        input_ids: promptIds,
        max_tokens: count,
        temperature: 0,
        ignore_eos: true,
      };
      return (await host.call('chat', body)).output_ids;
    },
    async close() {
      await server.close();
      await host.close();
    },
  };
}
export type TestHost = Awaited<ReturnType<typeof startHost>>;

/** The same, until the test ends. */
export async function openHost(...parameters: Parameters<typeof startHost>) {
  const host = await startHost(...parameters);
  onTestFinished(() => host.close());
  return host;
}

/** A host that joins `founder`'s network and lends to it. */
export async function openLender(
  founder: TestHost,
  flags: Partial<Settings> = {},
  options: Partial<HostOptions> = {},
) {
  const { invite } = await founder.call(
    founder.host.network.isMember ? 'network_invite' : 'network_create',
    {},
  );
  const peer = [founder.host.network.status()!.address!];
  const lender = await openHost({ contribute: 'always', name: 'lender', peer, ...flags }, options);
  await lender.call('network_join', { invite });
  return lender;
}

const importedInto = new Map<string, Promise<Home>>();

/** A new home that has the tiny model, shared. A file's tests import it once, and then copy it. */
export async function homeWithTiny(quantize = 'none') {
  const importOnce = async () => {
    const { call, close, home } = await startHost();
    await call('add', { source: tinyLlama(), quantize, private: false }).finally(close);
    return home;
  };
  if (!importedInto.has(quantize)) importedInto.set(quantize, importOnce());
  const original = await importedInto.get(quantize)!;
  const home = new Home(newFolder());
  home.identity();
  for (const name of ['blobs', 'models.json'])
    fs.cpSync(original.path(name), home.path(name), { recursive: true });
  return home;
}
