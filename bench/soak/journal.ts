import { codeOf, messageOf, type ErrorCode } from '../../src/shared/errors.ts';
import { settlesWithin } from '../../src/shared/waiting.ts';
import type { Host } from './hosts.ts';

/** Far above what any request needs, also on a busy machine. */
export const DEADLINE_MS = 90_000;

export interface Subject {
  readonly host: Host;
  readonly model: string;
}

interface Excuse extends Subject {
  readonly codes: readonly ErrorCode[];
  untilMs: number;
}

export type Outcome = 'answered' | 'cancelled' | 'excused' | 'failed' | 'hung';

/** Runs each request under a deadline, and keeps how it ended. */
export class Journal {
  readonly counts: Record<string, Partial<Record<Outcome, number>>> = {};
  readonly faults: string[] = [];
  longestMs = 0;
  private readonly excuses: Excuse[] = [];

  fault(text: string): void {
    this.faults.push(text);
    console.error(`${new Date().toISOString()} FAULT ${text}`);
  }

  /** Requests for the subject that overlap `work` may fail with these codes. */
  async excusing(
    subject: Subject,
    codes: readonly ErrorCode[],
    work: () => Promise<unknown>,
  ): Promise<void> {
    const excuse = { ...subject, codes, untilMs: Infinity };
    this.excuses.push(excuse);
    await work().finally(() => (excuse.untilMs = performance.now()));
  }

  async attempt(
    kind: string,
    subject: Subject,
    work: (signal: AbortSignal) => Promise<unknown>,
    cancelAfterMs?: number,
  ): Promise<void> {
    const startMs = performance.now();
    const name = `${kind} (${subject.model} on ${subject.host.name})`;
    const leaving = new AbortController();
    const timer =
      cancelAfterMs === undefined ? undefined : setTimeout(() => leaving.abort(), cancelAfterMs);
    const ending = work(leaving.signal).then(
      (): Outcome => 'answered',
      (error: unknown): Outcome => {
        if (leaving.signal.aborted) return 'cancelled';
        if (this.isExcused(subject, startMs, error)) return 'excused';
        this.fault(`${name} failed with ${String(codeOf(error))}: ${messageOf(error)}`);
        return 'failed';
      },
    );
    const outcome = (await settlesWithin(ending, DEADLINE_MS)) ? await ending : 'hung';
    if (outcome === 'hung') this.fault(`${name} has no answer after ${DEADLINE_MS / 1000} s`);
    clearTimeout(timer);
    leaving.abort();
    this.longestMs = Math.max(this.longestMs, performance.now() - startMs);
    const counts = (this.counts[kind] ??= {});
    counts[outcome] = (counts[outcome] ?? 0) + 1;
  }

  private isExcused({ host, model }: Subject, startMs: number, error: unknown): boolean {
    return this.excuses.some(
      (excuse) =>
        excuse.host === host &&
        excuse.model === model &&
        excuse.untilMs >= startMs &&
        excuse.codes.some((code) => code === codeOf(error)),
    );
  }
}
