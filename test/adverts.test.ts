import SecretStream from '@hyperswarm/secret-stream';
import { describe, expect, test } from 'vitest';
import { advertOf, outline } from '../bench/made-up-hosts.ts';
import { Swarm } from '../bench/swarm.ts';
import { Home } from '../src/main/home/home.ts';
import { Speeds } from '../src/main/machine/speeds.ts';
import { AdvertBook } from '../src/main/network/adverts/advert-book.ts';
import type { Advert } from '../src/main/network/adverts/advert.ts';
import { isFitToDial } from '../src/main/network/links/interfaces.ts';
import { MAX_LINKS, surplusLinks } from '../src/main/network/links/topology.ts';
import { Standing } from '../src/main/network/members/standing.ts';
import { seededRandom } from '../src/shared/seeded.ts';
import { GIB, MIB } from '../src/shared/sizes.ts';
import { newFolder } from './support/folders.ts';

const ADVERT = advertOf(GIB, 1e9);

function host(seed: number, clock = { nowMs: 1e12 }) {
  const keyPair = SecretStream.keyPair(Buffer.alloc(32, seed));
  return {
    clock,
    id: keyPair.publicKey.toString('hex'),
    book: new AdvertBook(keyPair, () => clock.nowMs),
  };
}
const pull = (to: { book: AdvertBook }, from: { book: AdvertBook }) =>
  to.book.accept(from.book.newerThan(to.book.digest()));

describe('an advert', () => {
  test('is passed on unchanged, and expires by its age, whatever the clocks say', () => {
    const [a, b, c] = [host(1), host(2, { nowMs: 5e11 }), host(3, { nowMs: 2e12 })];
    a.book.publish(ADVERT);
    pull(b, a);
    b.clock.nowMs += 50_000;
    expect(pull(c, b)).toMatchObject([{ id: a.id, advert: ADVERT }]);
    expect(pull(c, b)).toEqual([]);
    c.clock.nowMs += 9_000;
    expect(c.book.live().has(a.id)).toBe(true);
    c.clock.nowMs += 2_000;
    expect(c.book.live().has(a.id)).toBe(false);
  });

  test('is news when lending stops, but not when a ping changes', () => {
    const { book } = host(1);
    book.publish(ADVERT);
    expect(book.publish({ ...ADVERT, pings: [['x', 3]], free_bytes: GIB + MIB })).toBeUndefined();
    expect(book.publish({ ...ADVERT, contributing: false })).toBeDefined();
  });

  test('may have unknown fields, but no rate that is negative or not finite', () => {
    const accepted = (more: object) =>
      host(2).book.accept([host(1).book.publish({ ...ADVERT, ...more } as Advert)!]);
    expect(accepted({ of_a_later_version: 1 })[0].advert).toEqual(ADVERT);
    for (const rate of [-1, NaN, Infinity]) {
      expect(accepted({ network_bytes_per_s: rate })).toEqual([]);
      expect(accepted({ devices: [{ ...ADVERT.devices[0], decode_bytes_per_s: rate }] })).toEqual(
        [],
      );
    }
  });

  test("can't be changed on the way, or replaced by an older one", () => {
    const [a, b] = [host(1), host(2)];
    const old = a.book.publish(ADVERT)!;
    const changed = Buffer.from(old.body);
    changed.write('X', changed.indexOf('DESKTOP'));
    expect(b.book.accept([{ ...old, body: changed }])).toEqual([]);
    b.book.accept([a.book.publish({ ...ADVERT, state: 'offline' })!, old]);
    expect(b.book.live().size).toBe(0);
  });

  test('of a restarted host wins though its clock was set back, and a running twin is noticed', () => {
    const [before, after, peer] = [host(1), host(1, { nowMs: 1e11 }), host(2)];
    const gossip = (one: typeof before, name: string) => {
      one.book.publish({ ...ADVERT, name });
      pull(peer, one);
      pull(one, peer);
    };
    gossip(before, 'before');
    for (let round = 0; round < 5; round++) gossip(after, 'after');
    expect([peer.book.live().get(after.id)?.name, after.book.hasTwin]).toEqual(['after', false]);
    for (let round = 0; round < 8; round++)
      [before, after].forEach((one, index) => gossip(one, String(index)));
    expect(before.book.hasTwin || after.book.hasTwin).toBe(true);
  });
});

test('sixty hosts with churn learn of each other over a few links', () => {
  const swarm = new Swarm(60, outline('Qwen3-4B'), seededRandom('gossip'));
  for (let second = 0; second < 50; second++) swarm.tick();
  const { online } = swarm;
  for (const one of online.filter(({ links }) => links.size > 1)) {
    expect(swarm.viewOf(one).length).toBeGreaterThan(0.9 * online.length);
    expect(one.links.size).toBeLessThan(25);
  }
});

test('a double link, an unwanted one and any too many are closed, but none that is in use', () => {
  const link = (peerId: string, isOwn: boolean, unusedMs = 60_000) => ({ peerId, isOwn, unusedMs });
  const links = [
    link('a', true),
    link('a', false),
    link('z', true),
    link('z', false),
    link('u', true),
    link('v', true, 0),
    link('w', false),
  ];
  expect(surplusLinks('m', links, new Set('az'))).toEqual([links[0], links[4]]);
  const crowd = Array.from({ length: MAX_LINKS + 2 }, (_, index) =>
    link(String(index), false, index),
  );
  expect(surplusLinks('m', crowd, new Set(['31'])).map(({ peerId }) => peerId)).toEqual([
    '30',
    '29',
  ]);
});

test('a ban doubles with each fault, and is forgotten after an hour without one', () => {
  let nowMs = 1e12;
  const standing = new Standing(new Home(newFolder()), () => nowMs);
  const banMs = (waitMs: number) => {
    nowMs += waitMs;
    standing.blame('peer', 'It crashed.');
    standing.blame('peer', 'Its other stage crashed too.');
    return standing.banOf('peer')!.untilMs - nowMs;
  };
  expect([0, 60_000, 60_000, 4_000_000].map(banMs)).toEqual([5_000, 10_000, 20_000, 5_000]);
});

test('a drop outlasts a restart and doubles after one, and so does a pardon', () => {
  const HOUR_MS = 3_600_000;
  let nowMs = 1e12;
  const home = new Home(newFolder());
  const restarted = () => new Standing(home, () => nowMs);
  restarted().drop('peer', 'It was wrong.');
  expect(restarted().banOf('peer')).toEqual({
    untilMs: nowMs + HOUR_MS,
    reason: 'It was wrong.',
    isDrop: true,
  });
  nowMs += HOUR_MS;
  expect(restarted().banOf('peer')).toBeUndefined();
  restarted().drop('peer', 'It was wrong again.');
  expect(restarted().banOf('peer')!.untilMs).toBe(nowMs + 2 * HOUR_MS);
  restarted().pardon('peer');
  expect(restarted().banOf('peer')).toBeUndefined();
});

test.each([
  ['192.168.1.9:7879', [], true],
  ['[2001:db8::1]:7879', [], true],
  ['printer.example:7879', [], false],
  ['2130706433:7879', [], false],
  ['127.0.0.1:5432', ['0.0.0.0', '192.168.1.2'], false],
  ['[::1]:5432', [], false],
  ['[::ffff:7f00:1]:5432', [], false],
  ['0.0.0.0:5432', ['0.0.0.0'], false],
  ['224.0.0.251:5353', [], false],
  ['127.0.0.1:7879', ['localhost'], true],
  ['169.254.3.4:7879', ['192.168.1.2'], false],
  ['169.254.3.4:7879', ['169.254.8.8'], true],
  ['169.254.169.1:80', ['169.254.8.8'], false],
])('%s from an advert, at a PC that knows %j, is fit to dial: %s', (address, familiar, isFit) => {
  expect(isFitToDial(address, familiar)).toBe(isFit);
});

test('speeds follow recent runs, leave out tiny ones, and outlast a restart', () => {
  const home = new Home(newFolder());
  const speeds = new Speeds(home);
  speeds.note('decode cpu', MIB, 1, 1);
  expect(speeds.of('decode cpu')).toBeNull();
  speeds.note('decode cpu', 1e9, 1, 1);
  for (let run = 0; run < 600; run++) speeds.note('decode cpu', 1e9, 1, 0.1);
  speeds.save();
  expect(new Speeds(home).of('decode cpu')! / 1e10).toBeCloseTo(1, 2);
});
