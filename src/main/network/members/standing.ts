import type { PeerStatus } from '../../../shared/network.ts';

const FIRST_BAN_MS = 5_000;
const LONGEST_BAN_MS = 10 * 60_000;
/** A peer that has had no fault for this long starts afresh. */
const MEMORY_MS = 60 * 60_000;
const FIRST_DROP_MS = 60 * 60_000;

interface Conduct {
  faults: number;
  drops: number;
  checks: number;
  ban?: { untilMs: number; reason: string; isDrop: boolean };
}

/** What each peer has done wrong lately. */
export class Standing {
  private readonly peers = new Map<string, Conduct>();

  constructor(private readonly nowMs: () => number) {}

  /** For a crash or a silence. Until the ban ends, the peer is used only if no other will do. */
  blame(id: string, reason: string): void {
    const conduct = this.conductOf(id);
    // Each of its stages reports the same fault.
    if (this.banOf(id)) return;
    const isForgotten = this.nowMs() - (conduct.ban?.untilMs ?? 0) > MEMORY_MS;
    conduct.faults = isForgotten ? 1 : conduct.faults + 1;
    const forMs = Math.min(FIRST_BAN_MS * 2 ** (conduct.faults - 1), LONGEST_BAN_MS);
    conduct.ban = { untilMs: this.nowMs() + forMs, reason, isDrop: false };
  }

  /** For wrong results. Until the ban ends, the peer is not used at all. */
  drop(id: string, reason: string): void {
    const conduct = this.conductOf(id);
    const forMs = FIRST_DROP_MS * 2 ** Math.min(conduct.drops++, 8);
    conduct.ban = { untilMs: this.nowMs() + forMs, reason, isDrop: true };
  }

  notePassedCheck(id: string): void {
    this.conductOf(id).checks += 1;
  }

  pardon(id: string): void {
    this.peers.delete(id);
  }

  banOf(id: string): Conduct['ban'] {
    const ban = this.peers.get(id)?.ban;
    return ban && ban.untilMs > this.nowMs() ? ban : undefined;
  }

  status(id: string): Pick<PeerStatus, 'ban' | 'checks_passed'> {
    const ban = this.banOf(id);
    return {
      checks_passed: this.peers.get(id)?.checks ?? 0,
      ban: ban
        ? { until: new Date(ban.untilMs).toISOString(), reason: ban.reason, dropped: ban.isDrop }
        : null,
    };
  }

  private conductOf(id: string): Conduct {
    const conduct = this.peers.get(id) ?? { faults: 0, drops: 0, checks: 0 };
    this.peers.set(id, conduct);
    return conduct;
  }
}
