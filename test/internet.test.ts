import { spawn } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import dgram from 'node:dgram';
import { once } from 'node:events';
import path from 'node:path';
import { pathToFileURL } from 'node:url';
import SecretStream from '@hyperswarm/secret-stream';
import HyperDHT from 'hyperdht';
import { expect, onTestFinished, test } from 'vitest';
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

test('a relay that is closed drops those who use it', async () => {
  const open = { host: '127.0.0.1', ephemeral: false, firewalled: false };
  const first = new HyperDHT({ ...open, bootstrap: [] });
  await first.fullyBootstrapped();
  const bootstrap = [`127.0.0.1:${first.address().port}`];
  const nodes = [first, ...[1, 2, 3, 4].map(() => new HyperDHT({ ...open, bootstrap }))];
  onTestFinished(async () => {
    await Promise.all(nodes.map((node) => node.destroy({ force: true })));
  });
  await Promise.all(nodes.map((node) => node.fullyBootstrapped()));
  const keyPair = SecretStream.keyPair(randomBytes(32));
  const relay = await startRelay(nodes[1], keyPair, () => true);
  const stream = nodes[2].connect(keyPair.publicKey).on('error', () => undefined);
  // The relay's first message shows that it has accepted the connection.
  await once(stream, 'data');
  await relay.close();
  await expect.poll(() => stream.destroyed, { timeout: 30_000 }).toBe(true);
});
