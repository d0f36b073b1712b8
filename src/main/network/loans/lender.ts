import { isDeepStrictEqual } from 'node:util';
import type { DeviceInfo } from '../../../shared/devices.ts';
import type { StagecoachError } from '../../../shared/errors.ts';
import { at, uniqueBy } from '../../../shared/lists.ts';
import type { Settings } from '../../../shared/settings.ts';
import type { LayerMap } from '../../../shared/status.ts';
import { formatExactSize } from '../../../shared/sizes.ts';
import { ignore, onAbort } from '../../../shared/waiting.ts';
import type { Verdict } from '../../machine/lending-policy.ts';
import { layerCount, type Model } from '../../models/manifest.ts';
import { blocksOf, type Part } from '../../models/part.ts';
import type { Store } from '../../models/store.ts';
import type { LocalStage } from '../../stages/local-stage.ts';
import type { LocalStages } from '../../stages/local-stages.ts';
import type { Berth } from '../../stages/stage.ts';
import { layerMaps, ownLayers } from '../layer-maps.ts';
import { refusal } from './lease.ts';
import { answerLeases } from './leases.ts';
import { LentFiles } from '../files/lent-files.ts';
import type { Link } from '../links/links.ts';
import { Loan } from './loan.ts';
import { MAX_ADVERT_DEVICES, type Advert } from '../methods.ts';
import type { OnlinePeer } from '../peers.ts';
import { Fetcher } from '../files/transfer.ts';
import type { WorkBook } from './work-book.ts';

export interface LenderParts {
  readonly store: Store;
  readonly stages: LocalStages;
  readonly work: WorkBook;
  readonly settings: () => Settings;
  readonly devices: () => readonly DeviceInfo[];
  readonly verdict: () => Verdict;
  /** What the system can really give now, whatever the ledger would allow. */
  readonly spareBytes: () => number;
  readonly isMetered: () => Promise<boolean>;
  readonly log: (line: string) => void;
}

/** Grants and ends loans, as this host's policy and ledger allow. */
export class Lender {
  readonly work: WorkBook;
  readonly files: LentFiles;
  private readonly loans = new Set<Loan>();
  private readonly closing = new Set<Promise<void>>();

  constructor(private readonly parts: LenderParts) {
    this.work = parts.work;
    this.files = new LentFiles(parts.store, () => parts.settings().lend_disk, parts.log);
  }

  offer(): Omit<Advert, 'name' | 'version'> {
    const { store, stages, settings, devices, verdict, spareBytes } = this.parts;
    const isShared = (id: string): boolean =>
      !store.entries().some((one) => one.id === id && one.private);
    const pieces = uniqueBy(devices(), ({ type, name, adapter_id: adapter }) =>
      type === 'cpu' ? type : (adapter ?? name),
    );
    return {
      contributing: verdict().lends,
      free_bytes: Math.min(stages.ledger.freeBytes, spareBytes()),
      max_layers: settings().max_layers,
      loaded: [...this.loans].map(({ model, part }) => ({ model: model.id, part })),
      own: ownLayers(store, stages.list()).filter(({ model }) => isShared(model)),
      devices: pieces.slice(0, MAX_ADVERT_DEVICES).map(({ type, name }) => ({ type, name })),
    };
  }

  layerMaps(peers: readonly OnlinePeer[]): LayerMap[] {
    const { store, stages } = this.parts;
    return layerMaps(store, { stages: stages.list(), loans: [...this.loans], peers });
  }

  attend(link: Link, peerName: () => string): void {
    const { store, isMetered } = this.parts;
    const fetcher = new Fetcher(link.bulk, store.blobs, async () => {
      if (await isMetered())
        throw refusal('The peer is on a metered connection, so it fetches nothing.');
    });
    answerLeases(link.control, {
      consider: async ({ model: id, name, part }, grant) => {
        this.checkPolicy();
        const unpin = await store.pin([id]);
        try {
          await fetcher.fetchManifest(id);
          const model = { id, name, manifest: await store.manifest(id), isPrivate: false };
          await grant(() => this.loanFor(fetcher, model, part, peerName()));
        } finally {
          unpin();
          // Or a refused request would leave its manifest behind, outside the disk limit.
          if (!store.lentIds().includes(id)) await store.sweep().catch(ignore);
        }
      },
      end: (loan, reason) => this.end(loan, reason),
      count: (work) => this.work.count(link.peerId, 'given', work),
    });
  }

  /** The loans, in the order in which to end them: longest unused first. */
  list(): Loan[] {
    return [...this.loans].sort((a, b) => b.unusedMs - a.unusedMs);
  }

  /** Resolves when its memory is back. */
  async endLoanOf(berth: Berth, reason: string): Promise<void> {
    const loan = this.list().find((candidate) => candidate.berth === berth);
    if (loan) await this.end(loan, refusal(reason));
  }

  /** Ends every loan. Resolves when their memory is back. */
  async reclaim(reason: string): Promise<void> {
    for (const loan of this.list()) void this.end(loan, refusal(reason));
    await Promise.all(this.closing);
  }

  /** Ends the loans that no requester has used for `unload_after` minutes. */
  async endUnused(): Promise<void> {
    const { unload_after: minutes } = this.parts.settings();
    const unused = this.list().filter((loan) => minutes > 0 && loan.unusedMs >= minutes * 60_000);
    const reason = `The peer unloaded its stage after ${minutes} min without use.`;
    await Promise.all(unused.map((loan) => this.end(loan, refusal(reason))));
  }

  private checkPolicy(): void {
    const { lends, reason } = this.parts.verdict();
    if (!lends) throw refusal(`The peer is not lending: ${reason}`);
  }

  private loanFor(fetcher: Fetcher, model: Model, part: Part, peerName: string): Loan {
    const { store, settings } = this.parts;
    this.checkPolicy();
    const ofModel = [...this.loans].filter((loan) => loan.model.id === model.id);
    const shared = ofModel.find((loan) => isDeepStrictEqual(loan.part, part));
    if (shared) return shared;

    const { manifest } = model;
    const isOneStage = manifest.kind !== 'stage_graph' || part.end === part.start + 1;
    if (part.start >= part.end || part.end > manifest.blocks.length || !isOneStage) {
      throw refusal(`Blocks ${part.start} to ${part.end} are no stage of that model.`);
    }
    const layers = layerCount(
      [...ofModel.map((loan) => loan.part), part].flatMap((held) => blocksOf(manifest, held)),
    );
    const { max_layers: maxLayers } = settings();
    if (maxLayers !== null && layers > maxLayers) {
      throw refusal(
        `The peer would hold ${layers} layers of the model; its limit is ${maxLayers}.`,
      );
    }
    const berth = this.reserve(model, part, peerName);
    const loan = new Loan(model, part, berth, { fetcher, blobs: store.blobs, files: this.files });
    this.loans.add(loan);
    onAbort(loan.ended, () => void this.end(loan, loan.ended.reason as StagecoachError));
    return loan;
  }

  private reserve(model: Model, part: Part, peerName: string): Berth<LocalStage> {
    const { stages } = this.parts;
    const [spareBytes, beforeBytes] = [this.parts.spareBytes(), stages.ledger.reservedBytes];
    const berth = at(stages.reserve(model, [part], peerName), 0);
    const neededBytes = stages.ledger.reservedBytes - beforeBytes;
    if (neededBytes <= spareBytes) return berth;
    void berth.close();
    throw refusal(
      `The stage needs ${formatExactSize(neededBytes)} of memory; the peer can spare ${formatExactSize(spareBytes)} now.`,
    );
  }

  private async end(loan: Loan, reason: StagecoachError): Promise<void> {
    if (!this.loans.delete(loan)) return;
    const closed = loan.close(reason);
    this.closing.add(closed);
    await closed;
    this.closing.delete(closed);
  }
}
