import { z } from 'zod';
import { RUNTIME_KERNELS } from '../../shared/devices.ts';
import { MIB } from '../../shared/sizes.ts';
import type { Home } from '../home/home.ts';

const FILE = 'speeds.json';
/** A smaller run or transfer is mostly overhead, and says nothing of the speed of larger ones. */
const LEAST_BYTES = 16 * MIB;
/** Earlier measurements lose half their weight with every this many seconds of newer ones. */
const HALF_LIFE_S = 5;
/** Rates expire, or a PC that was once slow would be left out of plans and never measured again. */
const LIFETIME_MS = 24 * 3_600_000;

const ratesSchema = z.record(
  z.string(),
  z.object({ work: z.number(), seconds: z.number(), at_ms: z.number() }),
);

/** What is measured: decoding or prefill on the device with a given id, or fetching from peers. */
export type Activity = `${'decode' | 'prefill'} ${string}` | 'network';

/** A device's rates with our kernels are kept apart from its rates with the runtime's. */
export function activityOf(
  phase: 'decode' | 'prefill',
  deviceId: string,
  kernels = RUNTIME_KERNELS,
): Activity {
  return kernels === RUNTIME_KERNELS ? `${phase} ${deviceId}` : `${phase} ${deviceId} ${kernels}`;
}

/** This PC's recent rates, in bytes a second. models/reads.ts says what a stage's tokens count as. */
export class Speeds {
  private sums: z.infer<typeof ratesSchema>;
  private isSaved = true;

  constructor(private readonly home: Home) {
    this.sums = home.readCache(FILE, ratesSchema) ?? {};
  }

  note(activity: Activity, bytes: number, times: number, seconds: number): void {
    if (bytes < LEAST_BYTES || seconds <= 0) return;
    const old = (this.of(activity) !== null && this.sums[activity]) || { work: 0, seconds: 0 };
    const kept = 0.5 ** (seconds / HALF_LIFE_S);
    this.sums[activity] = {
      work: kept * old.work + bytes * times,
      seconds: kept * old.seconds + seconds,
      at_ms: Date.now(),
    };
    this.isSaved = false;
  }

  /** Null until it has been measured. */
  of(activity: Activity): number | null {
    const { work = 0, seconds = 0, at_ms: atMs = 0 } = this.sums[activity] ?? {};
    const isKnown = work > 0 && seconds > 0 && Date.now() - atMs < LIFETIME_MS;
    return isKnown ? Math.round(work / seconds) : null;
  }

  save(): void {
    if (this.isSaved) return;
    this.isSaved = true;
    this.home.writeCache(FILE, this.sums);
  }
}
