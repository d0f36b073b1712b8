import { execFileSync } from 'node:child_process';
import { expect, test } from 'vitest';
import { seededRandom } from '../../src/shared/seeded.ts';
import { hostIn } from '../support/host-process.ts';
import { Namespace, newSwitch } from '../support/namespaces.ts';
import { eventually } from '../support/network.ts';
import { REFERENCE, SHORT } from '../support/reference.ts';
import { tinyLlama } from '../support/tiny-llama.ts';

const ROUNDS = 25;
const AT_ONCE = 4;
const FAULTS = ['kill', 'freeze', 'partition', 'owner'] as const;

test("100 generations outlast kills, freezes, partitions and returning owners, with transformers' tokens", async (context) => {
  const random = seededRandom(process.env.CHAOS_SEED ?? 'stagecoach');
  const pick = <Item>(items: readonly Item[]) => items[Math.floor(random() * items.length)];
  const lan = await newSwitch(context);
  const own = new Namespace();
  own.plugInto(lan, '192.168.1.1');
  const a = await hostIn(own, { name: 'requester', max_layers: 2, threads: 1 });
  await a.call('add', { source: tinyLlama(), quantize: 'none', private: false });
  const { invite } = await a.call('network_create', {});

  // Any two of them make a route.
  const lenders = await Promise.all(
    ['x', 'y', 'z'].map(async (name, index) => {
      const pc = new Namespace();
      const cable = pc.plugInto(lan, `192.168.1.${index + 2}`);
      const start = (home?: string) => hostIn(pc, { name, max_layers: 2, threads: 1 }, home);
      const host = await start();
      await host.call('network_join', { invite });
      return { name, cable, start, host };
    }),
  );
  type Lender = (typeof lenders)[number];
  const causeOf = ({ cable }: Lender) => ({
    kill: { signal: 'SIGKILL' },
    freeze: { signal: 'SIGSTOP' },
    partition: { command: cable.cut },
    owner: {},
  });
  const undo = async (lender: Lender, fault: (typeof FAULTS)[number]) => {
    const { host, cable, start } = lender;
    if (fault === 'kill') lender.host = await host.kill().then(() => start(host.home));
    if (fault === 'freeze') host.child.kill('SIGCONT');
    if (fault === 'partition') execFileSync(cable.mend[0], cable.mend.slice(1));
    if (fault === 'owner') await host.ask('setIdle', 3600);
  };
  const lendingNow = async () =>
    (await a.status()).peers.filter((peer) => peer.contributing && peer.link);
  const inRoute = async () => {
    const { stages } = await a.call('load', { model: 'tiny' });
    return lenders.filter(({ name }) => stages.some(({ peer }) => peer?.name === name));
  };

  for (let round = 0; round < ROUNDS; round++) {
    await eventually(lendingNow).toHaveLength(3);
    const [victim, fault] = [pick(await inRoute()), FAULTS[round % FAULTS.length]];
    const inPrefill = random() < 0.4;
    const { state } = victim.host;
    const sprung = state.sprung;
    await victim.host.ask('arm', {
      ...causeOf(victim)[fault],
      inPrefill,
      after: Math.floor(random() * (inPrefill ? AT_ONCE : 20)),
    });
    const cases = Array.from({ length: AT_ONCE }, () => pick(REFERENCE.tiny.llama));
    const answers = await Promise.all(cases.map(({ prompt_ids: ids }) => a.greedy(ids)));
    expect({ round, fault, answers, sprung: state.sprung }).toEqual({
      ...{ round, fault, sprung: sprung + 1 },
      answers: cases.map(({ output_ids: ids }) => ids),
    });
    await undo(victim, fault);
  }

  // With one lender away and another frozen, no route is left.
  await eventually(lendingNow).toHaveLength(3);
  const used = await inRoute();
  await lenders.find((lender) => !used.includes(lender))!.host.ask('setIdle', 0);
  await used[0].host.ask('arm', { signal: 'SIGSTOP', inPrefill: false, after: 5 });
  const events = await a.ask('post', '/v1/completions', {
    input_ids: SHORT.prompt_ids,
    ignore_eos: true,
    stream: true,
  });
  expect(events).toMatch(/data: \{"error".*no other route/);
  await undo(used[0], 'freeze');
  await eventually(lendingNow).toHaveLength(2);
  expect(await a.greedy(SHORT.prompt_ids)).toEqual(SHORT.output_ids);
  expect((await a.status()).peers.filter(({ ban }) => ban?.dropped)).toEqual([]);

  // A requester that vanishes in the middle of an answer leaves nothing behind.
  await used[1].host.ask('arm', {
    command: ['sh', '-c', `kill -STOP ${a.child.pid}`],
    inPrefill: false,
    after: 5,
  });
  a.greedy(SHORT.prompt_ids).catch(() => {});
  await eventually(() => used[1].host.status()).toMatchObject({
    stages: [],
    memory: { reserved_bytes: 0 },
  });
});
