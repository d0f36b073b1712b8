import fs from 'node:fs';
import SecretStream from '@hyperswarm/secret-stream';
import { describe, expect, test } from 'vitest';
import { Home } from '../src/main/home/home.ts';
import {
  decodeInvite,
  encodeInvite,
  tagOf,
  type Invite,
} from '../src/main/network/members/invite.ts';
import { Membership } from '../src/main/network/members/membership.ts';
import { signValue } from '../src/main/network/members/signing.ts';
import { newFolder } from './support/folders.ts';
import { openHost, openLender } from './support/host.ts';
import { addressOf, eventually, statesAt } from './support/network.ts';

const HANDSHAKE = Buffer.alloc(64, 1);
const KEYS = [1, 2, 3, 4, 5].map((seed) => SecretStream.keyPair(Buffer.alloc(32, seed)));
const IDS = KEYS.map(({ publicKey }) => publicKey.toString('hex'));
const [FOUNDER, A, B, X, Y] = IDS;
const idsAt = ({ members }: Membership) => members.map(({ id }) => id).sort();
const forged = (invite: Invite, epoch: number): Invite => ({
  ...invite,
  tag: tagOf(invite),
  epoch,
  secret: 'f'.repeat(64),
});

/** Five hosts that all know each other, in the first epoch. */
function network() {
  const homes = IDS.map(() => new Home(newFolder()));
  const founder = Membership.found(homes[0], FOUNDER, { discovery: 'off', bootstrap: [] });
  const first = decodeInvite(encodeInvite(founder.invite));
  const others = [1, 2, 3, 4].map((index) => Membership.join(homes[index], IDS[index], first));
  for (const one of [founder, ...others])
    one.enrol(IDS.map((id) => ({ id, name: '', addresses: [] })));
  const [a, b, x] = others;
  return { homes, first, founder, a, b, x };
}

/** Whether a key with this invite gets in. */
function getsIn(at: Membership, id: string, invite: Invite) {
  const proofs = Membership.join(new Home(newFolder()), id, invite).proofs(HANDSHAKE, 'dialler');
  return at.admits(id, HANDSHAKE, 'dialler', proofs);
}

describe('a removal holds', () => {
  test.each([0, 1])(
    'at host %d after it has left, joined with the first invite and restarted',
    (index) => {
      const { homes, first, founder, a } = network();
      founder.remove(X, KEYS[0]);
      a.adopt(founder.roster);
      [founder, a][index].leave();
      expect(Membership.load(homes[index], IDS[index])).toBeUndefined();
      Membership.join(homes[index], IDS[index], first);
      const back = Membership.load(homes[index], IDS[index])!;
      expect([getsIn(back, X, first), getsIn(back, 'e'.repeat(64), first)]).toEqual([false, false]);
      expect(idsAt(back)).toEqual([[A, FOUNDER][index], B, Y].sort());
    },
  );

  test('when rosters arrive out of order', () => {
    const { first, founder, a } = network();
    founder.remove(X, KEYS[0]);
    const earlier = founder.roster;
    founder.remove(Y, KEYS[0]);
    for (const roster of [founder.roster, earlier]) a.adopt(roster);
    expect([a.epoch, idsAt(a)]).toEqual([founder.epoch, [FOUNDER, B].sort()]);
    expect(getsIn(a, Y, first)).toBe(false);
  });

  test.each([1, 2])(
    'when a founder from a backup signs %d rosters without knowing of it',
    (count) => {
      const { homes, founder, a, b } = network();
      const backup = fs.readFileSync(homes[0].path('network.json'));
      founder.remove(X, KEYS[0]);
      a.adopt(founder.roster);
      fs.writeFileSync(homes[0].path('network.json'), backup);
      const restored = Membership.load(homes[0], FOUNDER)!;
      restored.onRival = (rival) => restored.reconcile(rival, KEYS[0]);
      for (let round = 0; round < count; round++) restored.remove(Y, KEYS[0]);
      for (const member of [a, b]) member.adopt(restored.roster);
      expect([a.member(X), a.isCurrent(b.epoch)]).toEqual([undefined, false]);

      // The second time, as when the removed member shows it, it is no news.
      for (const roster of [a.roster, a.roster, b.roster]) restored.adopt(roster);
      for (const member of [a, b]) member.adopt(restored.roster);
      expect([restored, a, b].map(idsAt)).toEqual(
        [
          [A, B],
          [FOUNDER, B],
          [FOUNDER, A],
        ].map((ids) => ids.sort()),
      );
      expect([restored.epoch.epoch, a.epoch, b.epoch]).toEqual([
        count + 1,
        restored.epoch,
        restored.epoch,
      ]);
      expect(homes[0].notices.list()).toHaveLength(1);
    },
  );

  test('among rosters that name no earlier ones', () => {
    const { first, founder, a, b } = network();
    const [one, two] = [
      [FOUNDER, A, B, Y],
      [FOUNDER, A, B],
    ].map((members, index) => {
      const roster = {
        tag: tagOf(first),
        epoch: index + 1,
        secret: `${index}`.repeat(64),
        members,
      };
      return signValue(KEYS[0], 'roster', roster);
    });
    a.adopt(one);
    for (const roster of [one, two]) founder.adopt(roster);
    b.adopt(two);
    founder.remove(B, KEYS[0]);
    a.adopt(founder.roster);
    expect([a.epoch, idsAt(a)]).toEqual([founder.epoch, [FOUNDER]]);
  });
});

describe('an invite that claims a later epoch', () => {
  test.each([false, true])(
    'admits nobody, and keeps no roster out (after leaving: %s)',
    (leaves) => {
      const { homes, first, founder, a: before } = network();
      founder.remove(X, KEYS[0]);
      before.adopt(founder.roster);
      const invite = { ...forged(first, 99), bootstrap: ['127.0.0.1:9'] };
      if (leaves) before.leave();
      const a = leaves ? Membership.join(homes[1], A, invite) : before;
      a.renew(invite);
      expect([a.invite.secret, a.epoch]).toEqual([founder.invite.secret, founder.epoch]);
      expect([getsIn(a, X, invite), idsAt(a)]).toEqual([false, [FOUNDER, B, Y].sort()]);
      if (!leaves) expect(a.invite.bootstrap).toEqual([]);

      const newcomer = Membership.join(new Home(newFolder()), 'e'.repeat(64), founder.invite);
      expect(newcomer.admits(A, HANDSHAKE, 'dialler', a.proofs(HANDSHAKE, 'dialler'))).toBe(true);
      founder.remove(Y, KEYS[0]);
      a.adopt(founder.roster);
      expect(a.epoch).toEqual(founder.epoch);
    },
  );

  test('is forgotten by a newcomer that leaves', () => {
    const { first } = network();
    const home = new Home(newFolder());
    Membership.join(home, 'e'.repeat(64), forged(first, 99)).leave();
    expect(Membership.join(home, 'e'.repeat(64), first).invite.secret).toBe(first.secret);
  });
});

test('a founder that rejoins with the first invite keeps the removed member out, until it invites it again', async () => {
  const founder = await openHost({ name: 'founder' });
  const ousted = await openLender(founder, { name: 'ousted' });
  const first = await founder.call('network_invite', {});
  await founder.call('network_remove', { peer: 'ousted' });
  await founder.call('network_leave', {});
  await founder.call('network_join', first);
  Object.assign(ousted.host.settings.current, { peer: [addressOf(founder)] });
  await expect(ousted.call('network_join', first)).rejects.toMatchObject({
    code: 'invite_refused',
  });
  expect(statesAt(founder)).toEqual({});

  await ousted.call('network_join', await founder.call('network_invite', {}));
  await eventually(() => statesAt(founder)).toEqual({ ousted: 'online' });
  expect(decodeInvite((await ousted.call('network_invite', {})).invite).epoch).toBe(1);
});

test('a founder that runs only for the removal tells the members, also one that it never met', async () => {
  const founder = await openHost({ name: 'founder' });
  const [stays] = [
    await openLender(founder, { name: 'stays' }),
    await openLender(founder, { name: 'ousted' }),
  ];
  await eventually(() => statesAt(stays)).toMatchObject({ ousted: 'online' });
  await founder.close();
  const late = await openLender(stays, { name: 'late' });
  const command = await openHost({ name: 'founder' }, { home: founder.home, reach: 'dial' });
  await command.call('network_remove', { peer: 'ousted' });
  await command.close();
  expect(Object.keys(statesAt(stays)).sort()).toEqual(['founder', 'late']);
  await eventually(() => Object.keys(statesAt(late)).sort()).toEqual(['founder', 'stays']);
});
