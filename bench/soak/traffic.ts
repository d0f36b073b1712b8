import { setTimeout as sleep } from 'node:timers/promises';
import { at } from '../../src/shared/lists.ts';
import { Dice } from './dice.ts';
import type { Hosts } from './hosts.ts';
import type { Journal, Subject } from './journal.ts';
import { STEADY } from './models.ts';
import { REQUESTS, type Request } from './requests.ts';
import { UPSETS } from './upsets.ts';

export const CLIENTS = 4;
const MOST_PAUSE_MS = { client: 2_000, upset: 12_000 };
const CANCELLED_SHARE = 0.2;

/** One lender asks too, so that it borrows a model and shares the other's stage. */
function subjectsOf({ requester, all }: Hosts, request: Request): Subject[] {
  if (request.model) return [{ host: requester, model: request.model }];
  const own = ['local', 'split', STEADY].map((model) => ({ host: requester, model }));
  return [...own, { host: at(all, 1), model: 'split' }];
}

/** Sends every kind of request to every model once, undisturbed. */
export async function sendEachOnce(hosts: Hosts, journal: Journal, seed: string): Promise<void> {
  const dice = new Dice(seed);
  for (const request of REQUESTS) {
    for (const subject of subjectsOf(hosts, request))
      await journal.attempt(request.kind, subject, (signal) => request.send(subject, dice, signal));
  }
}

/** Clients and upsets, side by side. The seed fixes each one's choices, not how they interleave. */
export async function sendMix(
  hosts: Hosts,
  journal: Journal,
  seed: string,
  isOver: () => boolean,
): Promise<void> {
  const ask = (dice: Dice): Promise<void> => {
    const request = dice.weighted(REQUESTS);
    const subject = dice.pick(subjectsOf(hosts, request));
    const cancelAfterMs = dice.chance(CANCELLED_SHARE) ? dice.between(0, 10) ** 2 : undefined;
    const send = (signal: AbortSignal): Promise<void> => request.send(subject, dice, signal);
    return journal.attempt(request.kind, subject, send, cancelAfterMs);
  };
  const upset = (dice: Dice): Promise<void> =>
    dice.weighted(UPSETS).cause({ hosts, journal, dice });
  const repeat = async (name: string, mostPauseMs: number, act: typeof ask): Promise<void> => {
    for (let turn = 0; !isOver(); turn++) {
      // Dice of its own, as a turn that is cut short would shift the choices of all later ones.
      const dice = new Dice(`${turn} ${name} ${seed}`);
      await sleep(dice.between(0, mostPauseMs));
      await act(dice);
    }
  };
  await Promise.all([
    repeat('upset', MOST_PAUSE_MS.upset, upset),
    ...Array.from({ length: CLIENTS }, (_, index) =>
      repeat(`client ${index}`, MOST_PAUSE_MS.client, ask),
    ),
  ]);
}
