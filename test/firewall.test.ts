// test/full/powershell.test.ts runs the scripts. Here their answers are given.
import { expect, test } from 'vitest';
import { Firewall } from '../src/main/network/links/firewall.ts';

const PORTS = { tcp: 7879, udp: 7880 };
const PROGRAM = "C:\\Users\\O'Neil’s $(PC)\\Stagecoach.exe";

const rule = (protocol: number, ports: string, allows = true) => ({
  allows,
  profiles: 7,
  protocol,
  ports,
});
const NARROW = [rule(6, '7879'), rule(17, '7880'), rule(17, '5353')];

function policy(rules: object[], { current = 2, isWide = false } = {}) {
  const profiles = [{ bit: current, blocks_all: false, allows_rest: false }];
  return JSON.stringify({ current, profiles, rules, has_wide_rule: isWide });
}

/** A firewall that is as `before` until a script has had consent. */
function firewallOf(before: string, consents = true) {
  const elevated: string[] = [];
  const powerShell = async (script: string) => {
    const code = /-Verb RunAs.*'([\w+/=]+)'$/.exec(script)?.[1];
    if (!code) return elevated.length > 0 ? policy(NARROW) : before;
    if (!consents) throw new Error('The operation was canceled by the user');
    return String(elevated.push(Buffer.from(code, 'base64').toString('utf16le')));
  };
  return { firewall: new Firewall(powerShell, 'C:\\home', PROGRAM), elevated };
}

test.each([
  ['our three rules', 'open', NARROW],
  ["the rules of Windows' own dialog", 'open', [rule(6, '*'), rule(17, '*')]],
  ['lists and ranges', 'open', [rule(6, '80,7000-8000'), rule(17, '5353,7880')]],
  ['rules for an earlier peer port', 'blocked', [rule(6, '7000'), ...NARROW.slice(1)]],
  ['no rule for mDNS', 'blocked', NARROW.slice(0, 2)],
  ['a rule that blocks another port', 'open', [...NARROW, rule(6, '80', false)]],
  ['a rule that blocks all', 'blocked', [...NARROW, rule(256, '', false)]],
])('with %s, links are %s', async (_, state, rules) => {
  expect(await firewallOf(policy(rules)).firewall.look(PORTS)).toBe(state);
});

test.each([
  [2, 'Domain,Private'],
  [4, 'Domain,Private,Public'],
])('on a network of kind %d, one script opens three ports for %s', async (current, profiles) => {
  const { firewall, elevated } = firewallOf(policy([], { current }));
  await firewall.open(PORTS);
  const program = "-Program 'C:\\Users\\O''Neil’’s $(PC)\\Stagecoach.exe'";
  expect(elevated.map((script) => script.match(/-Profile .*/g))).toEqual([
    [
      `-Profile ${profiles} ${program} -Protocol TCP -LocalPort 7879 -RemoteAddress Any`,
      `-Profile ${profiles} ${program} -Protocol UDP -LocalPort 7880 -RemoteAddress Any`,
      `-Profile ${profiles} ${program} -Protocol UDP -LocalPort 5353 -RemoteAddress LocalSubnet`,
    ],
  ]);
});

test('without consent, or without a fixed port, it says what is still wrong', async () => {
  const refused = (before: string) => firewallOf(before, false).firewall;
  await expect(refused(policy([])).open(PORTS)).rejects.toThrow(/still blocks/);
  await expect(refused(policy(NARROW, { isWide: true })).open(PORTS)).rejects.toThrow(/every port/);
  await expect(refused(policy([])).open({ tcp: 0, udp: 0 })).rejects.toThrow(/peer port is 0/);
});
