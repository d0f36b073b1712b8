// What a graph needs depends on its inputs, so only a run tells. Its reservation is fitted to the first
// run, and makes room before each run whose inputs are larger than any before.
import { payloadBytes } from '../../shared/protocol/frame.ts';
import type { Tensor } from '../../shared/tensor.ts';
import { ramBytesOf } from '../machine/charge.ts';
import { isGraph } from '../models/manifest.ts';
import type { Launched } from './launcher.ts';
import type { WorkerReservation } from './reservation.ts';
import type { StageSpec } from './spec.ts';

/** How often a worker is measured during a run whose needs are not known yet. */
const MEASURE_MS = 100;

export class GraphMemory {
  private readonly loadedBytes: number;
  /** Of the runs that have succeeded. */
  private largestInputBytes: number | undefined;

  private constructor(
    private readonly spec: StageSpec,
    private readonly reservation: WorkerReservation,
    private readonly launched: Launched,
  ) {
    this.loadedBytes = launched.worker.rssBytes;
  }

  /** Only on the CPU and in our own worker is all that a graph takes measured. Elsewhere the estimate stays. */
  static of(
    spec: StageSpec,
    reservation: WorkerReservation,
    launched: Launched,
  ): GraphMemory | undefined {
    const isMeasured = launched.worker.isOurs && launched.device.ep === 'cpu';
    return isMeasured && isGraph(spec.model.manifest)
      ? new GraphMemory(spec, reservation, launched)
      : undefined;
  }

  async during<Result>(inputs: readonly Tensor[], run: () => Promise<Result>): Promise<Result> {
    const { worker } = this.launched;
    const inputBytes = payloadBytes(inputs);
    if (inputBytes <= (this.largestInputBytes ?? -1)) return run();
    const timer = setInterval(() => void worker.measure(), MEASURE_MS);
    const runAndMeasure = async (): Promise<Result> => {
      const result = await run();
      // An answer that is still on its way may be from before the run's peak. `widened` asks again.
      await worker.measure();
      return result;
    };
    try {
      const result = await this.reservation.widened(
        runAndMeasure,
        true,
        this.guessBytes(inputBytes),
      );
      await this.reservation.followPeak(worker);
      if (this.largestInputBytes === undefined) this.remember();
      this.largestInputBytes = Math.max(this.largestInputBytes ?? 0, inputBytes);
      return result;
    } finally {
      clearInterval(timer);
    }
  }

  /** Later plans and starts count on the peak of a worker's first run, so that one large input bars no others. */
  private remember(): void {
    const { worker, device } = this.launched;
    const { start, end } = this.spec.part;
    const peakBytes = Math.ceil(worker.peakRssBytes);
    if (peakBytes > 0) this.spec.note(device, { graph_run: { start, end, peak_bytes: peakBytes } });
  }

  /**
   * Takes a run's memory to grow as its inputs do. That is often far too much, so it never refuses a run,
   * and leaves half of the free memory to others. It is never less than the graph would have had unmeasured.
   */
  private guessBytes(inputBytes: number): number {
    const { spec, largestInputBytes: knownBytes, loadedBytes } = this;
    const { worker, device } = this.launched;
    const growth = knownBytes === undefined ? 0 : inputBytes / Math.max(knownBytes, 1);
    const grownBytes = loadedBytes + growth * (worker.peakRssBytes - loadedBytes);
    const { granted } = this.reservation;
    const mostBytes = (ramBytesOf(granted.charge) + spec.host.ledger.mostRamFor(granted)) / 2;
    return Math.max(ramBytesOf(spec.firstEstimateOn(device)), Math.min(grownBytes, mostBytes));
  }
}
