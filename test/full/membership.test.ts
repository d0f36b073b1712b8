import { once } from 'node:events';
import fs from 'node:fs';
import net from 'node:net';
import SecretStream from '@hyperswarm/secret-stream';
import { expect, test } from 'vitest';
import { Home } from '../../src/main/home/home.ts';
import { Connection } from '../../src/main/network/links/connection.ts';
import { listenOnTcp, tcpWay } from '../../src/main/network/links/tcp.ts';
import { decodeInvite, encodeInvite } from '../../src/main/network/members/invite.ts';
import { Membership } from '../../src/main/network/members/membership.ts';
import {
  ADVERT,
  FETCH,
  GOSSIP,
  HELLO,
  LINK_VERSION,
  MEMBERS,
} from '../../src/main/network/methods.ts';
import { failure, json } from '../support/cli.ts';
import { newFolder } from '../support/folders.ts';
import { openHost, openLender, type TestHost } from '../support/host.ts';
import { addressOf, answer, eventually, requester, statesAt } from '../support/network.ts';
import { SHORT } from '../support/reference.ts';

const NEVER = new AbortController().signal;
const problemsAt = ({ host }: TestHost) => host.network.status()!.problems;

async function joinThrough(member: TestHost, invite: string, name: string) {
  const host = await openHost({ name, peer: [addressOf(member)] });
  await host.call('network_join', { invite });
  return host;
}

test('a member enrols while the founder is offline, and all find each other after a restart', async () => {
  const founder = await openHost({ name: 'founder' });
  const first = await openLender(founder, { name: 'first' });
  await founder.close();
  const second = await openLender(first, { name: 'second' });
  expect(statesAt(second)).toEqual({ first: 'online', founder: 'offline' });

  // On another port, and with no address but those that it stored.
  const again = await openHost({ name: 'founder' }, { home: founder.home });
  await eventually(() => statesAt(again)).toEqual({ first: 'online', second: 'online' });
  await eventually(() => second.host.network.peers()).toMatchObject([
    { link: 'direct' },
    { link: 'direct' },
  ]);
});

test("a removed member can't return, under its key or a new one, and one that was away stays", async () => {
  const founder = await openHost({ name: 'founder' });
  const [stays, away, ousted] = [
    await openLender(founder, { name: 'stays' }),
    await openLender(founder, { name: 'away' }),
    await openLender(founder, { name: 'ousted' }),
  ];
  const { invite: old } = await ousted.call('network_invite', {});
  await eventually(() => statesAt(stays)).toMatchObject({ away: 'online', ousted: 'online' });
  await away.close();
  await expect(stays.call('network_remove', { peer: 'ousted' })).rejects.toMatchObject({
    code: 'forbidden',
  });
  await expect(founder.call('network_remove', { peer: 'nobody' })).rejects.toMatchObject({
    remedy: expect.stringContaining('"ousted"'),
  });

  const { invite: fresh } = await founder.call('network_remove', { peer: 'ousted' });
  await eventually(() => statesAt(stays)).toEqual({ founder: 'online', away: 'offline' });
  await eventually(() => problemsAt(ousted)).toContainEqual(
    expect.objectContaining({ code: 'invite_refused' }),
  );
  expect(fs.readFileSync(ousted.home.path('network.json'), 'utf8')).not.toContain(
    decodeInvite(fresh).secret,
  );
  await founder.close();
  await expect(joinThrough(stays, old, 'disguised')).rejects.toMatchObject({
    code: 'invite_refused',
  });

  // It still takes the old invite, and meets the removed member, until it hears of the new epoch.
  const back = await openHost({ name: 'away' }, { home: away.home });
  await eventually(() => statesAt(back)).toEqual({ founder: 'offline', stays: 'online' });
  expect(decodeInvite((await back.call('network_invite', {})).invite).epoch).toBe(1);
  const newcomer = await joinThrough(back, fresh, 'newcomer');
  await eventually(() => statesAt(newcomer)).toEqual({
    founder: 'offline',
    stays: 'online',
    away: 'online',
  });
  expect(Object.values(statesAt(ousted))).not.toContain('online');

  await ousted.call('network_join', { invite: fresh });
  await ousted.call('config_set', { key: 'peer', value: [addressOf(stays)] });
  await eventually(() => statesAt(stays)).toMatchObject({ ousted: 'online' });
});

test('a key that the removed member enrolled at a straggler goes with the old epoch', () => {
  const keys = [1, 2, 3].map((seed) => SecretStream.keyPair(Buffer.alloc(32, seed)));
  const [founderId, stragglerId, oustedId] = keys.map(({ publicKey }) => publicKey.toString('hex'));
  const member = (id: string) => ({ id, name: '', addresses: [] });
  const founder = Membership.found(new Home(newFolder()), founderId, {
    discovery: 'off',
    bootstrap: [],
  });
  const [straggler, ousted] = [stragglerId, oustedId].map((id) =>
    Membership.join(new Home(newFolder()), id, founder.invite),
  );
  founder.enrol([stragglerId, oustedId].map(member));
  straggler.enrol([oustedId, 'd'.repeat(64)].map(member));

  ousted.remove(stragglerId, keys[2]);
  straggler.adopt(ousted.roster);
  expect(straggler.invite.epoch).toBe(0);
  founder.remove(oustedId, keys[0]);
  straggler.adopt(founder.roster);
  expect(straggler.members.map(({ id }) => id)).toEqual([founderId]);
});

test('a stranger is told nothing, and a crowd of them keeps no member out', async () => {
  const a = await requester();
  await a.call('network_create', {});
  const way = tcpWay(addressOf(a), SecretStream.keyPair(Buffer.alloc(32, 9)));
  const stranger = new Connection(await way.open(NEVER));
  for (const method of [ADVERT, MEMBERS, GOSSIP, FETCH])
    await expect(stranger.request(method, {} as never)).rejects.toMatchObject({
      code: 'peer_failed',
    });
  const hello = { version: 2, link: 'l', purpose: 'control', proof: new Uint8Array(32) } as const;
  await expect(stranger.request(HELLO, hello)).rejects.toMatchObject({ code: 'invite_refused' });
  await expect(
    stranger.request(HELLO, { ...hello, proof: new Uint8Array(2 ** 20) }),
  ).rejects.toThrow(/was lost/);

  const crowd = Array.from({ length: 100 }, () =>
    net
      .connect(Number(addressOf(a).split(':')[1]), '127.0.0.1')
      .on('error', () => {})
      .resume(),
  );
  await once(crowd[0], 'close');
  await openLender(a);
  expect(await answer(a)).toEqual(SHORT.output_ids);
  expect(Object.keys(statesAt(a))).toEqual(['lender']);
  for (const socket of crowd) socket.destroy();
});

test('a member that speaks another link version is told so, and tells its owner', async () => {
  const a = await openHost();
  const invite = decodeInvite((await a.call('network_create', {})).invite);
  const keyPair = SecretStream.keyPair(Buffer.alloc(32, 7));
  const membership = Membership.join(
    new Home(newFolder()),
    keyPair.publicKey.toString('hex'),
    invite,
  );
  const later = new Connection(await tcpWay(addressOf(a), keyPair).open(NEVER));
  const proof = membership.proof(later.stream.handshakeHash, 'dialler');
  const refusal = await later
    .request(HELLO, { version: 99, link: 'l', purpose: 'control', proof })
    .catch((error) => error);
  expect(refusal).toMatchObject({
    code: 'version_mismatch',
    message: expect.stringMatching(new RegExp(`version 99.*${LINK_VERSION}`)),
  });
  later.close();

  const server = await listenOnTcp(
    { ...a.host.settings.current, peer_port: 0 },
    keyPair,
    (stream) => new Connection(stream).handle(HELLO, () => Promise.reject(refusal)),
  );
  await a.call('config_set', {
    key: 'peer',
    value: [`127.0.0.1:${(server.address() as net.AddressInfo).port}`],
  });
  expect(problemsAt(a)).toMatchObject([{ code: 'version_mismatch' }]);
  server.close();
});

test('a copied home is noticed on both PCs, and gets its own identity by joining again', async () => {
  const founder = await openHost({ name: 'founder' });
  const original = await openLender(founder, { name: 'original' });
  const copy = new Home(newFolder());
  for (const file of ['home.json', 'network.json'])
    fs.copyFileSync(original.home.path(file), copy.path(file));
  const twin = await openHost({ name: 'twin', peer: [addressOf(founder)] }, { home: copy });
  await eventually(() => [original, twin].flatMap(problemsAt).map(({ code }) => code)).toEqual([
    'duplicate_identity',
    'duplicate_identity',
  ]);

  await twin.call('network_leave', {});
  await twin.call('network_join', await founder.call('network_invite', {}));
  await eventually(() => statesAt(founder)).toEqual({ original: 'online', twin: 'online' });
  expect(problemsAt(twin)).toEqual([]);
});

test('an invite carries the answer to where the PCs are, and one of the first format still works', async () => {
  const home = newFolder();
  const { invite } = await json(home, 'network', 'create', '--bootstrap', '127.0.0.1:9');
  expect(decodeInvite(invite)).toMatchObject({ discovery: 'internet', bootstrap: ['127.0.0.1:9'] });
  expect(await failure(newFolder(), 'network', 'create', '--bootstrap', 'nowhere')).toMatchObject({
    message: expect.stringMatching(/HOST:PORT/),
  });
  expect(await failure(home, 'network', 'firewall')).toMatchObject({
    remedy: expect.stringMatching(/5353/),
  });
  const full = { ...decodeInvite(invite), relays: ['b'.repeat(64)], tag: 'c'.repeat(64) };
  expect(decodeInvite(encodeInvite(full))).toEqual(full);
  expect(
    decodeInvite(
      'stagecoach://join/lgHEIAEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAMQgAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgKjbGFukbAxOTIuMTY4LjEuMjo3ODc5PxBXLQ',
    ),
  ).toMatchObject({ discovery: 'lan', addresses: ['192.168.1.2:7879'], bootstrap: [], relays: [] });
});
