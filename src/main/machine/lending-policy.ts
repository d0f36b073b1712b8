import type { Settings } from '../../shared/settings.ts';

const IDLE_AFTER_SECONDS = 180;

/** What can be seen of the owner. */
export interface Presence {
  readonly idleSeconds: number;
  readonly onBattery: boolean;
}

export interface Verdict {
  readonly lends: boolean;
  readonly reason: string;
}

/** Whether to lend now, and why. `presence` is undefined where input can't be observed. */
export function lendingVerdict(
  contribute: Settings['contribute'],
  isInNetwork: boolean,
  presence: Presence | undefined,
): Verdict {
  const no = (reason: string): Verdict => ({ lends: false, reason });
  if (!isInNetwork) return no('This PC is in no network.');
  if (contribute === 'never') return no('Lending is switched off.');
  if (contribute === 'always')
    return { lends: true, reason: 'Lending is always on, at low priority.' };
  if (!presence) {
    return no(
      'Without a window, the host can\'t tell when you are away. Set "contribute" to "always" to lend.',
    );
  }
  if (presence.onBattery) return no('This PC is on battery.');
  if (presence.idleSeconds < IDLE_AFTER_SECONDS) {
    return no(
      `This PC is in use; it lends after ${IDLE_AFTER_SECONDS / 60} minutes without input.`,
    );
  }
  return { lends: true, reason: 'This PC is idle.' };
}
