import type { Settings } from '../../shared/settings.ts';
import type { Tensor } from '../../shared/tensor.ts';
import { ignore, onAbort, settlesWithin } from '../../shared/waiting.ts';
import { estimateBytes } from '../machine/estimate.ts';
import type { Ledger, Reservation } from '../machine/ledger.ts';
import type { Blobs } from '../models/blobs.ts';
import type { Model } from '../models/manifest.ts';
import { describePart, type Part } from '../models/part.ts';
import { admit, wantsInputs } from './admission.ts';
import { LocalStage } from './local-stage.ts';
import type { Berth } from './stage.ts';
import type { WorkerChild } from './worker-child.ts';
import { Worker, type WorkerWaits } from './worker.ts';

/** This host's workers, for its own models and for peers'. Each lives inside a reservation. */
export class LocalStages {
  private readonly running = new Set<LocalStage>();

  constructor(
    readonly ledger: Ledger,
    private readonly blobs: Blobs,
    private readonly settings: () => Settings,
    private readonly waits: WorkerWaits,
  ) {}

  list(): LocalStage[] {
    return [...this.running];
  }

  /** Reserves memory for all the parts, or throws. `lentTo` names the peer that they are for. */
  reserve(model: Model, parts: readonly Part[], lentTo?: string): Berth<LocalStage>[] {
    const claims = parts.map((part) => ({
      owner: `${model.name}: ${describePart(model.manifest, part)}${lentTo === undefined ? '' : `, for ${lentTo}`}`,
      bytes: estimateBytes(model.manifest, part),
    }));
    const reservations = this.ledger.reserve(`"${model.name}"`, claims);
    return parts.flatMap((part, index) => {
      const reservation = reservations[index];
      return reservation ? this.berth(model, part, reservation, lentTo !== undefined) : [];
    });
  }

  private berth(
    model: Model,
    part: Part,
    reservation: Reservation,
    lowPriority: boolean,
  ): Berth<LocalStage> {
    const { blobs, waits } = this;
    const settings = this.settings();
    const { manifest } = model;
    const closing = new AbortController();
    const children: WorkerChild[] = [];
    let opening: Promise<LocalStage> | undefined;
    let retire: (() => Promise<void>) | undefined;
    let closed: Promise<void> | undefined;

    const startWorker = (kind: 'configured' | 'ours'): Promise<Worker> => {
      const { worker, worker_arg: parameters } = settings;
      const command =
        kind === 'configured' && worker !== null ? [worker, ...parameters] : undefined;
      return Worker.start(
        { command, lowPriority, waits, onSpawn: (child) => children.push(child) },
        closing.signal,
      );
    };
    const load = async (inputs?: readonly Tensor[]): Promise<LocalStage> => {
      const admitted = await admit({
        blobs,
        manifest,
        part,
        settings,
        inputs,
        startWorker,
        signal: closing.signal,
      });
      const stage = new LocalStage(model, part, admitted);
      retire = () => admitted.worker.retire();
      reservation.moveTo(admitted.provider.device);
      this.running.add(stage);
      onAbort(stage.ended, () => this.running.delete(stage));
      return stage;
    };
    const unload = async (): Promise<void> => {
      closing.abort();
      await opening?.catch(ignore);
      await retire?.();
      const gone = Promise.all(children.map((child) => child.gone)).then(() =>
        reservation.release(),
      );
      if (!(await settlesWithin(gone, waits.exitMs))) reservation.quarantine();
    };
    return {
      wantsInputs: wantsInputs(manifest, part, settings),
      open: (inputs) => (opening ??= load(inputs)),
      close: () => (closed ??= unload()),
    };
  }
}
