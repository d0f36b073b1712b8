import { cacheLengthFor } from '../../shared/decoder/layout.ts';
import type { Step } from '../../shared/decoder/step.ts';
import type { DeviceInfo } from '../../shared/devices.ts';
import { sum } from '../../shared/lists.ts';
import type { StageCalls } from '../../shared/protocol/stage-calls.ts';
import { ignore, unlessAborted } from '../../shared/waiting.ts';
import type { Charge } from '../machine/charge.ts';
import { cacheTokenBytes } from '../machine/device-estimate.ts';
import type { Reservation } from '../machine/ledger.ts';
import { needsOf } from '../models/lower/needs.ts';
import { cacheLengthsOf } from '../models/lower/segments.ts';
import { isDecoder } from '../models/manifest.ts';
import type { WorkerReservation } from './reservation.ts';
import type { StageSpec } from './spec.ts';

/** The tokens that a step adds to a sequence. */
type Span = Pick<Step, 'sequence' | 'position' | 'length' | 'multiStep'>;

/**
 * Keeps an accelerator's reservation up with its keys and values. It starts with room for one text of
 * the full context, which all slots share, and grows before each step that makes them need more.
 */
export class CacheGrowth {
  /** The most by which the reservation has grown. */
  peakBytes = 0;
  private grownBytes = 0;
  /** For each sequence that has a slot, the longest buffers that the worker may have for it. */
  private readonly held = new Map<string, number>();
  /** Of those, the finished ones, which stay for the prefix cache. The longest unused come first. */
  private readonly kept = new Set<string>();
  /** Those that lost their slots for lack of memory, and have not claimed one since. */
  private readonly evicted = new Set<string>();

  private constructor(
    private readonly spec: StageSpec,
    private readonly reservation: WorkerReservation,
    private readonly calls: StageCalls,
    private readonly lengths: readonly number[],
    private readonly tokenBytes: number,
  ) {}

  /** Undefined for a stage whose reservation covers all its slots from the start. */
  static of(
    spec: StageSpec,
    reservation: WorkerReservation,
    { device, calls }: { device: DeviceInfo; calls: StageCalls },
  ): CacheGrowth | undefined {
    const { model, part } = spec;
    if (!isDecoder(model.manifest) || !spec.growsCacheOn(device)) return undefined;
    const lengths = cacheLengthsOf(part.context, needsOf(device));
    const tokenBytes = cacheTokenBytes(model.manifest, part, device);
    return new CacheGrowth(spec, reservation, calls, lengths, tokenBytes);
  }

  /** Comes before the worker's claim. If that needs a kept slot, it is freed here, so that both agree on which. */
  async claim(sequence: string): Promise<void> {
    this.kept.delete(sequence);
    this.evicted.delete(sequence);
    if (this.held.has(sequence)) return;
    const [oldest] = this.kept;
    if (oldest !== undefined && this.held.size >= this.spec.part.slots) await this.drop(oldest);
    this.held.set(sequence, 0);
  }

  /** Releases the sequence in the worker too. */
  async release(sequence: string, keeps = false): Promise<void> {
    this.evicted.delete(sequence);
    if (!keeps || !this.held.has(sequence)) return this.drop(sequence);
    this.kept.delete(sequence);
    this.kept.add(sequence);
    await this.calls.release(sequence, true);
  }

  /** Frees a running sequence's slot. Its tokens must be computed again. */
  async evict(sequence: string): Promise<void> {
    this.evicted.add(sequence);
    await this.drop(sequence);
  }

  hasLostSlot(sequence: string): boolean {
    return this.evicted.has(sequence);
  }

  /**
   * Reserves for what the worker will hold after these steps. If that is not free, it drops kept
   * sequences, then ends loans, and then unloads unused models. False if all that is not enough.
   */
  async makeRoom(steps: readonly Span[]): Promise<boolean> {
    const { held, reservation } = this;
    const { host } = this.spec;
    const wanted = steps.flatMap(({ sequence, position, length, multiStep }) => {
      const end = position + length + (multiStep?.draws.length ?? 0);
      const tokens = cacheLengthFor(this.lengths, end);
      return tokens > (held.get(sequence) ?? Infinity) ? [[sequence, tokens] as const] : [];
    });
    if (wanted.length === 0) return true;
    const needed = (): number => this.bytesFor(new Map([...held, ...wanted]));
    const fits = (released: readonly Reservation[] = []): boolean =>
      !host.ledger.shortfallFor(this.chargeFor(needed()), reservation.granted, released);
    for (const sequence of this.kept) if (!fits()) await this.drop(sequence);
    if (!fits()) await reservation.endLoansFor(this.chargeFor(needed()), reservation.granted);
    // A replica takes only memory that nothing else wants.
    if (!fits() && !reservation.granted.recall)
      await unlessAborted(host.makeWay(fits), reservation.signal).catch(ignore);
    if (!fits()) return false;
    for (const [sequence, tokens] of wanted) held.set(sequence, tokens);
    this.settle();
    return true;
  }

  private async drop(sequence: string): Promise<void> {
    this.kept.delete(sequence);
    await this.calls.release(sequence, false);
    this.held.delete(sequence);
    const before = this.grownBytes;
    this.settle();
    if (this.grownBytes < before) this.spec.host.onMemoryFreed();
  }

  /** Makes the reservation what the held buffers need. If that is more, it has been seen to fit. */
  private settle(): void {
    const bytes = this.bytesFor(this.held);
    this.spec.host.ledger.change(this.reservation.granted, this.chargeFor(bytes));
    this.grownBytes = bytes;
    this.peakBytes = Math.max(this.peakBytes, bytes);
  }

  private bytesFor(held: ReadonlyMap<string, number>): number {
    return Math.max(sum(held.values()) - this.spec.part.context, 0) * this.tokenBytes;
  }

  private chargeFor(grownBytes: number): Charge {
    const { items, ...charge } = this.reservation.granted.charge;
    const cacheBytes = items.cache_bytes - this.grownBytes + grownBytes;
    return { ...charge, items: { ...items, cache_bytes: cacheBytes } };
  }
}
