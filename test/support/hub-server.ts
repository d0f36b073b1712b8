import { createHash } from 'node:crypto';
import { once } from 'node:events';
import http from 'node:http';
import net from 'node:net';
import { onTestFinished } from 'vitest';
import { stagecoach } from './cli.ts';
import { newFolder } from './folders.ts';

export const COMMIT = 'c'.repeat(40);
export type Interceptor = (name: string, response: http.ServerResponse, bytes: Buffer) => unknown;

export async function listen(server: http.Server) {
  await once(server.listen(0, '127.0.0.1'), 'listening');
  onTestFinished(() => void server.close().closeAllConnections());
  return `http://127.0.0.1:${(server.address() as net.AddressInfo).port}`;
}

/** A hub with one repository, owner/net. `intercept` may answer a download itself. */
export async function startHub(
  contents: Record<string, Uint8Array | object>,
  listedSizes: Record<string, number> = {},
) {
  const files = new Map(
    Object.entries(contents).map(([name, content]) => [
      name,
      Buffer.from(content instanceof Uint8Array ? content : JSON.stringify(content)),
    ]),
  );
  const tree = [...files].map(([name, bytes]) => ({
    type: 'file',
    path: name,
    size: listedSizes[name] ?? bytes.length,
    oid: createHash('sha1').update(`blob ${bytes.length}\0`).update(bytes).digest('hex'),
    lfs: name.endsWith('.json')
      ? undefined
      : { oid: createHash('sha256').update(bytes).digest('hex') },
  }));
  const hub = {
    downloads: [] as string[],
    tokens: new Set(),
    intercept: (() => false) as Interceptor,
    /** May answer any request, a listing too. */
    front: (() => false) as (request: http.IncomingMessage, reply: http.ServerResponse) => unknown,
    home: newFolder(),
    /** What the hub says of the repository. */
    info: {},
  };
  const answer: http.RequestListener = (request, response) => {
    const route = request.url!.split('?')[0];
    const name = route.replace(`/owner/net/resolve/${COMMIT}/`, '');
    const { range, authorization } = request.headers;
    hub.tokens.add(authorization);
    if (hub.front(request, response)) return;
    if (route === '/api/models/owner/net/revision/main')
      return response.end(JSON.stringify({ sha: COMMIT, ...hub.info }));
    if (route === '/api/models/owner/net/tree/main') return response.end(JSON.stringify(tree));
    if (!files.has(name)) return response.writeHead(404).end();
    hub.downloads.push(range ? `${name} ${range}` : name);
    const bytes = files.get(name)!.subarray(Number(/\d+/.exec(range ?? '0')));
    response.statusCode = range ? 206 : 200;
    return hub.intercept(name, response, bytes) || response.end(bytes);
  };
  const url = await listen(http.createServer(answer));
  const add = async (source = 'owner/net', env = {}, flags: string[] = []) => {
    const variables = { HF_ENDPOINT: url, HF_HOME: hub.home, HF_HUB_DOWNLOAD_TIMEOUT: '2', ...env };
    return JSON.parse(
      (await stagecoach(hub.home, ['add', source, ...flags, '--json'], { env: variables })).stdout,
    );
  };
  return Object.assign(hub, { url, add, answer });
}

/** A proxy that leads to loopback alone. With a `login`, as USER:PASSWORD, it refuses all others. */
export async function startProxy(login?: string) {
  const targets = new Set<string>();
  const server = http.createServer().on('connect', ({ url, headers }, client) => {
    if (login && headers['proxy-authorization'] !== `Basic ${btoa(login)}`)
      return void client.end('HTTP/1.1 407 Login\r\n\r\n');
    targets.add(url!);
    const upstream = net.connect(Number(url!.split(':').pop()), '127.0.0.1', () =>
      client.write('HTTP/1.1 200 OK\r\n\r\n'),
    );
    client
      .on('error', () => upstream.destroy())
      .pipe(upstream.on('error', () => client.destroy()))
      .pipe(client);
  });
  return { url: await listen(server), targets };
}
