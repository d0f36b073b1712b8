import type net from 'node:net';
import SecretStream from '@hyperswarm/secret-stream';
import { expect, onTestFinished, test } from 'vitest';
import { Connection } from '../src/main/network/links/connection.ts';
import { listenOnTcp } from '../src/main/network/links/tcp.ts';
import { HELLO, LINK_VERSION } from '../src/main/network/methods.ts';
import { PeerError } from '../src/main/network/peer-errors.ts';
import { ON_LOOPBACK, serve, stagecoach } from './support/cli.ts';
import { newFolder } from './support/folders.ts';
import { openHost } from './support/host.ts';

test('joining a host of another version says to update, and keeps the membership', async () => {
  const founder = await openHost();
  const { invite } = await founder.call('network_create', {});
  const refusal = new PeerError('link_version', LINK_VERSION, 2);
  const older = await listenOnTcp(
    { ...founder.host.settings.current, peer_port: 0 },
    SecretStream.keyPair(Buffer.alloc(32, 7)),
    (stream) => new Connection(stream).handle(HELLO, () => Promise.reject(refusal)),
  );
  onTestFinished(() => void older.close());
  const address = `127.0.0.1:${(older.address() as net.AddressInfo).port}`;
  const home = newFolder();
  await serve(home, ...ON_LOOPBACK, '--peer', address);

  const { stdout } = await stagecoach(home, ['network', 'join', invite]);
  expect(stdout).toMatch(
    new RegExp(`^Joined. Peers online: 0.\nNo link to ${address}. .*link version.* Update`),
  );
});
