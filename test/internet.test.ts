import { spawn } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import dgram from 'node:dgram';
import { once } from 'node:events';
import path from 'node:path';
import { pathToFileURL } from 'node:url';
import SecretStream from '@hyperswarm/secret-stream';
import blindRelay from 'blind-relay';
import HyperDHT from 'hyperdht';
import { expect, onTestFinished, test } from 'vitest';
import { UploadLimit } from '../src/main/network/files/upload-limit.ts';
import { Internet } from '../src/main/network/links/internet.ts';
import { startRelay } from '../src/main/network/links/relay.ts';
import { ROOT } from './support/folders.ts';

/** A port on loopback that answers nothing. */
async function silentPort() {
  const socket = dgram.createSocket('udp4');
  await once(socket.bind(0, '127.0.0.1'), 'listening');
  onTestFinished(() => void socket.close());
  return socket.address().port;
}

test('a host whose bootstrap nodes never answered can still exit', async () => {
  const module = pathToFileURL(path.join(ROOT, 'dist/main/network/links/internet.js'));
  const script = `
    import SecretStream from '@hyperswarm/secret-stream';
    import { setTimeout as sleep } from 'node:timers/promises';
    import { Internet } from '${module}';
    const internet = new Internet({
      keyPair: SecretStream.keyPair(), tag: 'tag', host: '127.0.0.1', port: 0,
      bootstrap: ['127.0.0.1:${await silentPort()}'], accept() {}, isMember() {}, relays: () => [],
    });
    for (; !internet.problem; await sleep(100)) internet.tick(true, false);
    await internet.close();`;
  const child = spawn(process.execPath, ['--input-type=module', '-e', script], { cwd: ROOT });
  onTestFinished(() => void child.kill('SIGKILL'));
  expect(await once(child, 'exit')).toEqual([0, null]);
});

async function fiveNodes() {
  const open = { host: '127.0.0.1', ephemeral: false, firewalled: false };
  const first = new HyperDHT({ ...open, bootstrap: [] });
  await first.fullyBootstrapped();
  const bootstrap = [`127.0.0.1:${first.address().port}`];
  const nodes = [first, ...[1, 2, 3, 4].map(() => new HyperDHT({ ...open, bootstrap }))];
  onTestFinished(async () => {
    await Promise.all(nodes.map((node) => node.destroy({ force: true })));
  });
  await Promise.all(nodes.map((node) => node.fullyBootstrapped()));
  return nodes;
}

test('a relay that is closed drops those who use it', async () => {
  const nodes = await fiveNodes();
  const keyPair = SecretStream.keyPair(randomBytes(32));
  const relay = await startRelay(nodes[1], keyPair, () => true);
  const stream = nodes[2].connect(keyPair.publicKey).on('error', () => undefined);
  // The relay's first message shows that it has accepted the connection.
  await once(stream, 'data');
  await relay.close();
  await expect.poll(() => stream.destroyed, { timeout: 30_000 }).toBe(true);
});

test("a member's relay shares the upload limit with weights, and drops a removed member", async () => {
  const nodes = await fiveNodes();
  const keyPair = SecretStream.keyPair(randomBytes(32));
  let [limit, isMember] = [null as string | null, true];
  const upload = new UploadLimit(() => limit);
  const relay = await startRelay(nodes[1], keyPair, () => isMember, upload);
  const token = blindRelay.token();
  // As the DHT does for two hosts whose routers allow no direct link.
  const [sender, receiver] = await Promise.all(
    [nodes[2], nodes[3]].map(async (node, index) => {
      const control = node.connect(keyPair.publicKey).on('error', () => undefined);
      const stream = node.createRawStream().on('error', () => undefined);
      const client = blindRelay.Client.from(control, { id: control.publicKey });
      const [remoteId] = await once(client.pair(index === 0, token, stream), 'data');
      const { socket, remotePort, remoteHost } = control.rawStream;
      stream.connect(socket, remoteId, remotePort, remoteHost);
      stream.write(Buffer.of(0));
      await once(stream, 'data');
      return { control, stream };
    }),
  );
  const carry = async (size: number) => {
    const [sent, chunks] = [randomBytes(size), [] as Buffer[]];
    const take = (chunk: Buffer) => chunks.push(chunk);
    receiver.stream.on('data', take);
    sender.stream.write(sent);
    await expect.poll(() => Buffer.concat(chunks).length).toBe(size);
    receiver.stream.off('data', take);
    expect(Buffer.concat(chunks).equals(sent)).toBe(true);
  };
  await carry(2_000_000);

  limit = '400KB';
  const startMs = performance.now();
  const pieces = Array.from({ length: 10 }, () => upload.pass(40_000, AbortSignal.timeout(60_000)));
  await Promise.all([carry(400_000), ...pieces]);
  // Two seconds' worth, less one burst. Either alone would take one.
  expect(performance.now() - startMs).toBeGreaterThan(1_800);

  isMember = false;
  relay.review();
  await expect.poll(() => sender.control.destroyed, { timeout: 30_000 }).toBe(true);
});

test('the DHT tells which UDP port it took when the peer port was in use', async () => {
  const port = await silentPort();
  const internet = new Internet({
    ...{ keyPair: SecretStream.keyPair(randomBytes(32)), tag: 'tag', host: '127.0.0.1', port },
    bootstrap: [`127.0.0.1:${port}`],
  } as never);
  onTestFinished(() => internet.close());
  const socket = dgram.createSocket('udp4');
  onTestFinished(() => void socket.close());
  const taken = (await internet.udpPort())!;
  expect(taken).not.toBe(port);
  await expect(once(socket.bind(taken, '127.0.0.1'), 'listening')).rejects.toThrow(/EADDRINUSE/);
});
