import { z } from 'zod';
import type { PeerStatus } from '../../../shared/network.ts';
import type { Home } from '../../home/home.ts';

const FILE = 'dropped.json';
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

const storedSchema = z.array(
  z.object({ id: z.string(), drops: z.int().positive(), until_ms: z.number(), reason: z.string() }),
);

/** What each peer has done wrong lately. Wrong results are remembered across restarts. */
export class Standing {
  private readonly peers = new Map<string, Conduct>();

  constructor(
    private readonly home: Home,
    private readonly nowMs: () => number,
  ) {
    const consequence = 'Peers that were dropped for wrong results are used, and checked, again.';
    const stored = home.readOrSetAside(FILE, storedSchema, consequence) ?? [];
    for (const { id, drops, until_ms: untilMs, reason } of stored)
      this.peers.set(id, { faults: 0, checks: 0, drops, ban: { untilMs, reason, isDrop: true } });
  }

  /** For a crash or a silence. Until the ban ends, the peer is used only if no other will do. */
  blame(id: string, reason: string): void {
    const conduct = this.conductOf(id);
    // Each of the peer's stages reports the same fault, which must count only once.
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
    this.save();
  }

  notePassedCheck(id: string): void {
    this.conductOf(id).checks += 1;
  }

  pardon(id: string): void {
    this.peers.delete(id);
    this.save();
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

  /** A full disk must not keep a peer from being dropped, so this never fails. */
  private save(): void {
    const stored: z.infer<typeof storedSchema> = [...this.peers]
      .filter(([, { drops }]) => drops > 0)
      .map(([id, { drops, ban }]) => ({
        id,
        drops,
        until_ms: ban?.isDrop ? ban.untilMs : 0,
        reason: ban?.isDrop ? ban.reason : '',
      }));
    this.home.writeCache(FILE, stored);
  }

  private conductOf(id: string): Conduct {
    const conduct = this.peers.get(id) ?? { faults: 0, drops: 0, checks: 0 };
    this.peers.set(id, conduct);
    return conduct;
  }
}
