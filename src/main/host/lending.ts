import type { LendingStatus } from '../../shared/lending.ts';
import type { Host, HostOptions } from '../host.ts';
import { lendingVerdict, type Presence, type Verdict } from '../machine/lending-policy.ts';
import { Lender } from '../network/lender.ts';

const POLICY_INTERVAL_MS = 500;

export interface LendingOptions {
  /** Where the owner's input can be observed. */
  readonly presence?: () => Presence;
}

/** Lends to peers while the owner's policy allows it, and takes everything back when it doesn't. */
export class Lending {
  readonly lender: Lender;
  private pausedUntil: Date | undefined;
  private timer: NodeJS.Timeout | undefined;

  constructor(
    private readonly host: Host,
    private readonly options: HostOptions,
  ) {
    const { store, stages, settings } = host;
    this.lender = new Lender({
      store,
      stages,
      settings: () => settings.current,
      verdict: () => this.verdict(),
    });
  }

  /** Only a host that is there to stay is started. */
  start(): void {
    this.timer = setInterval(() => void this.enforce(), POLICY_INTERVAL_MS);
  }

  verdict(): Verdict {
    const { reach, presence } = this.options;
    const { network, settings } = this.host;
    if (reach !== 'listen' && network.isMember)
      return { lends: false, reason: 'No host is running on this home.' };
    if (this.status().paused_until !== null) return { lends: false, reason: 'Lending is paused.' };
    return lendingVerdict(settings.current.contribute, network.isMember, presence?.());
  }

  status(): LendingStatus {
    const { pausedUntil } = this;
    const none = { tokens: 0, runs: 0, compute_s: 0 };
    return {
      paused_until: pausedUntil && pausedUntil > new Date() ? pausedUntil.toISOString() : null,
      sees_input: this.options.presence !== undefined,
      keeps_awake: false,
      tokens_per_s: 0,
      given: none,
      used: none,
      disk_bytes: 0,
    };
  }

  /** With 0 minutes, ends a pause. */
  async pause(minutes: number): Promise<Pick<LendingStatus, 'paused_until'>> {
    this.pausedUntil = new Date(Date.now() + minutes * 60_000);
    await this.enforce();
    return { paused_until: this.status().paused_until };
  }

  /** Ends the loans if the policy says so now. Resolves when their memory is back. */
  async enforce(): Promise<void> {
    const { lends, reason } = this.verdict();
    if (!lends) await this.lender.reclaim(`The peer stopped lending: ${reason}`);
  }

  close(): void {
    clearInterval(this.timer);
  }
}
