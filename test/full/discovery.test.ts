import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { createInterface } from 'node:readline';
import { expect, onTestFinished, test } from 'vitest';
import { estimateBytes } from '../../src/main/machine/estimate.ts';
import { decodeInvite } from '../../src/main/network/members/invite.ts';
import { CLI } from '../support/cli.ts';
import { newFolder } from '../support/folders.ts';
import { hostIn } from '../support/host-process.ts';
import { behindNat, Namespace, newSwitch, Switch } from '../support/namespaces.ts';
import { eventually, requester } from '../support/network.ts';
import { SHORT } from '../support/reference.ts';
import { tinyLlama } from '../support/tiny-llama.ts';

type Pc = Awaited<ReturnType<typeof hostIn>>;

const LENDS = { contribute: 'always', spot_check: 0 } as const;
const linksAt = async (pc: Pc) =>
  Object.fromEntries((await pc.status()).peers.map(({ name, link }) => [name, link]));
const addTiny = (pc: Pc) =>
  pc.call('add', { source: tinyLlama(), quantize: 'none', private: false });

function pcOn(hub: Switch, address: string) {
  const pc = new Namespace();
  pc.plugInto(hub, address);
  return pc;
}

async function rendezvousOn(internet: Switch) {
  const words = [process.execPath, CLI, 'rendezvous', '--json', '--home', newFolder()];
  const [command, ...rest] = [...pcOn(internet, '11.0.0.1').enter, ...words];
  const child = spawn(command, rest, { stdio: ['ignore', 'pipe', 'inherit'] });
  onTestFinished(() => void child.kill('SIGKILL'));
  return JSON.parse((await once(createInterface(child.stdout), 'line'))[0]) as {
    bootstrap: string[];
    relay: string;
  };
}

test('three PCs find each other from an invite alone, and serve a model that fits on no two', async (context) => {
  const lan = await newSwitch(context);
  // Each has a virtual adapter that is listed first, and leads nowhere.
  const pcs = [1, 2, 3].map((number) => {
    const pc = pcOn(new Switch(), `172.17.${number}.1`);
    pc.plugInto(lan, `192.168.1.${number}`);
    return pc;
  });
  const { manifest } = await (await requester()).host.store.model('tiny');
  const bytesOf = (start: number, end: number) =>
    estimateBytes(manifest, { start, end, context: 1024, slots: 1 });
  const flags = { ...LENDS, context: 1024, parallel: 1 };
  const founder = await hostIn(pcs[0], {
    ...flags,
    name: 'a',
    memory: String(bytesOf(0, 3) + bytesOf(7, 8)),
    max_layers: 2,
  });
  await addTiny(founder);
  const { invite } = await founder.call('network_create', {});

  // The invite's addresses are out of date by the time that it is used.
  pcs[0].ip('address delete 192.168.1.1/24 dev eth1');
  pcs[0].ip('address add 192.168.1.77/24 dev eth1');
  const joined = async (index: number, name: string) => {
    const pc = await hostIn(pcs[index], { ...flags, name, memory: String(bytesOf(3, 5)) });
    await pc.call('network_join', { invite });
    return pc;
  };
  const b = await joined(1, 'b');
  await eventually(() => linksAt(founder)).toEqual({ b: 'direct' });
  await expect(founder.greedy(SHORT.prompt_ids)).rejects.toThrow(
    /^2 of the 6 layers.*of memory is missing/,
  );
  const c = await joined(2, 'c');
  await eventually(() => linksAt(c)).toEqual({ a: 'direct', b: 'direct' });
  expect(await founder.greedy(SHORT.prompt_ids)).toEqual(SHORT.output_ids);
  expect((await founder.status()).routes[0].stages.map(({ layers }) => layers)).toEqual([
    [0, 2],
    [2, 4],
    [4, 6],
    null,
  ]);

  pcs[1].ip('address delete 192.168.1.2/24 dev eth1');
  pcs[1].ip('address add 192.168.1.88/24 dev eth1');
  await eventually(() => founder.greedy(SHORT.prompt_ids).catch(String)).toEqual(SHORT.output_ids);
  await eventually(() => linksAt(b)).toEqual({ a: 'direct', c: 'direct' });
});

test('a blocked port is explained, and a PC that can only dial out still lends', async (context) => {
  const lan = await newSwitch(context);
  const [one, two] = [pcOn(lan, '192.168.1.1'), pcOn(lan, '192.168.1.2')];
  for (const pc of [one, two]) pc.blockIncoming();
  const a = await hostIn(one, { name: 'a', max_layers: 2 });
  const b = await hostIn(two, { ...LENDS, name: 'b' });
  await addTiny(a);
  await b.call('network_join', await a.call('network_create', {}));
  await eventually(async () => (await b.status()).network!.problems).toMatchObject([
    { message: expect.stringMatching(/^192.168.1.1:7879 .* firewall blocks the port/) },
  ]);
  one.nft('flush ruleset');
  await eventually(() => linksAt(a)).toEqual({ b: 'direct' });
  expect(await a.greedy(SHORT.prompt_ids)).toEqual(SHORT.output_ids);
});

test.for([
  ['kept', 'direct'],
  ['random', 'relayed'],
] as const)(
  'behind two NATs whose ports are %s, the link is %s',
  async ([ports, link], context) => {
    const internet = await newSwitch(context);
    const { bootstrap, relay } = await rendezvousOn(internet);
    const a = await hostIn(behindNat(internet, '11.0.0.2', ports), { name: 'a', max_layers: 2 });
    const b = await hostIn(behindNat(internet, '11.0.0.3', ports), { ...LENDS, name: 'b' });
    await addTiny(a);
    await a.call('network_create', { discovery: 'internet', bootstrap });
    const inviteNow = async () => (await a.call('network_invite', {})).invite;
    await eventually(async () => decodeInvite(await inviteNow())).toMatchObject({
      bootstrap,
      relays: [relay],
    });
    await b.call('network_join', { invite: await inviteNow() });
    await eventually(() => linksAt(a)).toEqual({ b: link });
    expect(await a.greedy(SHORT.prompt_ids)).toEqual(SHORT.output_ids);
    expect([await linksAt(a), await linksAt(b)]).toEqual([{ b: link }, { a: link }]);
  },
);

test('a member with a public address relays where the bootstrap nodes do not', async (context) => {
  const internet = await newSwitch(context);
  const nodes = `const first = DHT.bootstrapper(7880, '11.0.0.1');
    for (let n = 0; n < 5; n++) await new DHT({ bootstrap: ['11.0.0.1:7880'], ephemeral: false, firewalled: false }).fullyBootstrapped();
    console.log(first.port);`;
  const [command, ...words] = [
    ...pcOn(internet, '11.0.0.1').enter,
    process.execPath,
    '--input-type=module',
    '-e',
    `import DHT from 'hyperdht'; ${nodes}`,
  ];
  const child = spawn(command, words, { stdio: ['ignore', 'pipe', 'inherit'] });
  onTestFinished(() => void child.kill('SIGKILL'));
  await once(child.stdout, 'data');

  const open = await hostIn(pcOn(internet, '11.0.0.4'), {
    name: 'open',
    contribute: 'never',
    relay: false,
    lend_upload: '300KB',
  });
  const a = await hostIn(behindNat(internet, '11.0.0.2', 'random'), { name: 'a', max_layers: 2 });
  const b = await hostIn(behindNat(internet, '11.0.0.3', 'random'), { ...LENDS, name: 'b' });
  await addTiny(a);
  const { invite } = await open.call('network_create', {
    discovery: 'internet',
    bootstrap: ['11.0.0.1:7880'],
  });
  await Promise.all([a, b].map((pc) => pc.call('network_join', { invite })));
  await eventually(async () => (await a.status()).network!.problems).toMatchObject([
    { address: 'b', code: 'no_relay' },
  ]);
  await open.call('config_set', { key: 'relay', value: true });
  await eventually(() => open.status()).toMatchObject({ network: { is_relay: true } });
  await eventually(() => linksAt(a)).toEqual({ open: 'direct', b: 'relayed' });
  expect(await a.greedy(SHORT.prompt_ids)).toEqual(SHORT.output_ids);
});
