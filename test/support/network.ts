import { expect, vi } from 'vitest';
import type { Step, StepResult } from '../../src/shared/decoder/step.ts';
import { homeWithTiny, openHost, openLender, type TestHost } from './host.ts';
import { SHORT } from './reference.ts';

export const eventually = (read: () => unknown) => expect.poll(read, { timeout: 40_000 });
export const answer = (host: TestHost) => host.greedy('tiny', SHORT.prompt_ids, 24);
export const addressOf = ({ host }: TestHost) => host.network.status()!.address!;

/** A host that has the tiny model, and may hold two of its six layers. Each token is one step. */
export async function requester(flags = {}, quantize = 'none') {
  const home = await homeWithTiny(quantize);
  return openHost({ max_layers: 2, name: 'requester', speculation: false, ...flags }, { home });
}

/** A loaded route over two lenders, of three layers each. */
export async function overTwoLenders(flags = {}, quantize = 'none') {
  const a = await requester({ max_layers: 0, ...flags }, quantize);
  const lenders = [
    await openLender(a, { name: 'x', max_layers: 3 }),
    await openLender(a, { name: 'y', max_layers: 3 }),
  ];
  const { stages } = await a.call('load', { model: 'tiny' });
  const [first, second] = stages[1].peer!.name === 'x' ? lenders : lenders.toReversed();
  return { a, first, second, stages };
}

export const givenTokens = ({ host }: TestHost) => host.lending.status().given.tokens;
export const killWorker = ({ host }: TestHost) =>
  process.kill(host.stages.list()[0].figures().pid, 'SIGKILL');

/** The states of a host's peers, by name. */
export function statesAt({ host }: TestHost) {
  return Object.fromEntries(host.network.peers().map(({ name, state }) => [name, state]));
}

/** From now on, whom a host blames and why. A ban itself may be over before a test looks. */
export function blamesAt({ host: { network } }: TestHost) {
  const { mock } = vi.spyOn(network.standing, 'blame');
  return () => mock.calls.map(([id, reason]) => [network.memberNamed(id).name, reason]);
}

/** Lets a test see, delay or change each step of a host's only stage. `count` starts at 1. */
export function meddle(
  { host }: TestHost,
  change: (results: StepResult[], count: number, steps: readonly Step[]) => unknown,
) {
  const [stage] = host.stages.list();
  const step = stage.step.bind(stage);
  let count = 0;
  stage.step = async (...parameters) => {
    const results = await step(...parameters);
    await change(results, ++count, parameters[0]);
    return results;
  };
}
