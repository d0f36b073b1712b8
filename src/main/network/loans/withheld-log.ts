import { asStagecoachError, type ErrorCode } from '../../../shared/errors.ts';
import { PeerError } from '../peer-errors.ts';

/** Their codes say all that there is to say. */
const ROUTINE: readonly ErrorCode[] = ['cancelled', 'no_free_slot', 'too_many_requests'];
/** So that a peer can't push everything else out of the log. */
const MOST_PER_MINUTE = 30;

/** Logs the full text of the errors of which peers get only a code. */
export class WithheldLog {
  private minute = { startMs: -Infinity, lines: new Set<string>() };

  constructor(private readonly log: (line: string) => void) {}

  note(peerName: string, thrown: unknown): void {
    const error = asStagecoachError(thrown);
    if (ROUTINE.includes(error.code)) return;
    if (error instanceof PeerError && error.code === 'lease_refused') return;
    const nowMs = performance.now();
    if (nowMs - this.minute.startMs >= 60_000) this.minute = { startMs: nowMs, lines: new Set() };
    const { lines } = this.minute;
    const line = `Work for the peer "${peerName}" failed with ${error.code}. ${error.message}`;
    if (lines.has(line) || lines.size >= MOST_PER_MINUTE) return;
    lines.add(line);
    this.log(line);
  }
}
