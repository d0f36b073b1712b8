import { isDeepStrictEqual } from 'node:util';
import type { DeviceInfo } from '../../../shared/devices.ts';
import { asStagecoachError, type ErrorCode } from '../../../shared/errors.ts';
import type { Work } from '../../../shared/lending.ts';
import { at } from '../../../shared/lists.ts';
import type { LayerMap } from '../../../shared/network.ts';
import type { Settings } from '../../../shared/settings.ts';
import { ignore, onAbort, SerialQueue } from '../../../shared/waiting.ts';
import { MACHINE } from '../../machine/limits.ts';
import { checkBase, isAdapterModel, misfit, type Adapter } from '../../models/adapter.ts';
import { layerCount, type Model } from '../../models/manifest.ts';
import { blocksOf, filesOfPart, type Part } from '../../models/part.ts';
import { checkPeerManifest } from '../../models/peer-graph.ts';
import type { Store } from '../../models/store.ts';
import type { Terms } from '../../stages/confinement.ts';
import { devicesAllowed } from '../../stages/device-preference.ts';
import type { LocalStage } from '../../stages/local-stage.ts';
import type { LocalStages } from '../../stages/local-stages.ts';
import { ADVERT_LIMITS, deviceOffers, type Advert } from '../adverts/advert.ts';
import { Fetcher } from '../files/fetcher.ts';
import { LentFiles } from '../files/lent-files.ts';
import type { Supply } from '../files/supply.ts';
import { layerMaps, ownLayers } from '../layer-maps.ts';
import type { Link } from '../links/links.ts';
import { PeerError, type Reason } from '../peer-errors.ts';
import type { OnlinePeer } from '../peers.ts';
import type { Forwarding } from './forwarding.ts';
import { answerLeases } from './leases.ts';
import { Loan } from './loan.ts';
import type { WorkBook } from './work-book.ts';

/** These errors are not logged, since their codes say all that there is to say. */
const ROUTINE: readonly ErrorCode[] = ['cancelled', 'no_free_slot', 'too_many_requests'];
/** The most lines a minute, so that a peer can't push everything else out of the log. */
const MOST_PER_MINUTE = 30;

/** Logs the full text of the errors of which peers get only a code. */
class WithheldLog {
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

export interface LenderParts {
  readonly store: Store;
  readonly stages: LocalStages;
  readonly supply: Supply;
  readonly work: WorkBook;
  readonly settings: () => Settings;
  readonly devices: () => readonly DeviceInfo[];
  /** Why this host doesn't lend now. Undefined if it does. */
  readonly whyNot: () => Reason | undefined;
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
  private readonly withheld: WithheldLog;

  constructor(private readonly parts: LenderParts) {
    this.work = parts.work;
    this.withheld = new WithheldLog(parts.log);
    const { store, stages, settings, log } = parts;
    this.files = new LentFiles(store, stages, () => settings().lend_disk, log);
  }

  /** The lender's part of this host's advert. */
  offer(): Pick<
    Advert,
    | 'contributing'
    | 'free_bytes'
    | 'max_layers'
    | 'disk_bytes'
    | 'approved'
    | 'devices'
    | 'loaded'
    | 'graph_needs'
    | 'own'
  > {
    const { store, stages, devices, whyNot, spareBytes } = this.parts;
    const { ledger } = stages;
    const settings = this.parts.settings();
    const capacityBytes = ledger.limits().get(MACHINE)?.capacityBytes ?? 0;
    const own = ownLayers(store, stages.list()).filter(({ model }) => !store.isPrivate(model));
    // An outside worker's devices are not known before it starts.
    const usable = devicesAllowed(
      settings.worker === null ? settings : { ...settings, device: 'cpu' },
      devices(),
    );
    return {
      contributing: whyNot() === undefined,
      free_bytes: Math.max(Math.min(capacityBytes - ledger.reservedBytes, spareBytes()), 0),
      max_layers: settings.max_layers,
      disk_bytes: this.files.roomBytes(),
      approved: this.approved()?.slice(0, ADVERT_LIMITS.list) ?? null,
      devices: deviceOffers(
        stages,
        usable,
        devices(),
        stages.hardware.kernels.choose(settings),
        settings.worker !== null,
      ),
      loaded: [...this.loans].slice(0, ADVERT_LIMITS.list).map((loan) => loan.advert()),
      graph_needs: stages.graphNeeds().slice(0, ADVERT_LIMITS.list),
      own: own.slice(0, ADVERT_LIMITS.list),
    };
  }

  /** The ids of the models that this host may run for peers. Undefined if it may run any. */
  approved(): string[] | undefined {
    const { lend_models: which, approved_model: ids } = this.parts.settings();
    if (which === 'any') return undefined;
    const { store } = this.parts;
    const all = [...ids, ...store.sharedEntries().map(({ id }) => id)];
    return [...new Set(all.flatMap((id) => store.withEncoder(id)))];
  }

  layerMaps(peers: readonly OnlinePeer[]): LayerMap[] {
    const { store, stages } = this.parts;
    return layerMaps(store, { stages: stages.list(), loans: [...this.loans], peers });
  }

  attend(link: Link, forwarding: Forwarding, peerName: () => string): void {
    const { store } = this.parts;
    for (const connection of [link.control, link.bulk])
      connection.onFailure = (error) => this.withheld.note(peerName(), error);
    forwarding.attend(link);
    // Manifests are fetched one at a time, because each is gathered in memory.
    const manifests = new SerialQueue();
    const count = (work: Work): void => this.work.count(link.peerId, 'given', work);
    const withModel = async <Result>(
      { id, name }: Pick<Model, 'id' | 'name'>,
      use: (model: Model) => Promise<Result>,
    ): Promise<Result> => {
      const unpin = await store.pin([id]);
      try {
        await manifests.run(() => this.fetchManifest(link, id));
        const manifest = checkPeerManifest(await store.manifest(id));
        return await use({ id, name, manifest, isPrivate: false });
      } finally {
        unpin();
        // Otherwise a refused request would leave its manifest behind, outside the disk limit.
        if (!store.lentIds().includes(id) && !store.has(id)) await store.sweep().catch(ignore);
      }
    };
    answerLeases(
      link,
      forwarding,
      count,
      async ({ model: id, name, part, for_adapters: isForAdapters }, grant) => {
        this.checkPolicy(id);
        const forAdapters = isForAdapters ? { ids: [], bytes: 0, refusedBy: [] } : undefined;
        await withModel({ id, name }, (model) =>
          grant(() => this.loanFor({ ...model, forAdapters }, part, peerName())),
        );
      },
      ({ adapter: id, name }, loan) =>
        async (use) => {
          if (!this.isApproved(id)) throw new PeerError('adapter_not_approved');
          return withModel({ id, name }, (model) => use(this.adapterOf(model, loan)));
        },
    );
  }

  /** The loans, in the order in which to end them: longest unused first. */
  list(): Loan[] {
    return [...this.loans].sort((a, b) => b.unusedMs - a.unusedMs);
  }

  /** Ends one loan. Resolves when its memory is back. */
  recall(loan: Loan, reason: Reason = 'recalled'): Promise<void> {
    return loan.close(new PeerError(reason));
  }

  /** Ends every loan. Resolves when their memory is back. */
  async endAll(reason: Reason): Promise<void> {
    for (const loan of this.list()) void this.recall(loan, reason);
    await Promise.all(this.closing);
  }

  /** Ends the loans that no requester has used for `unload_after` minutes, and those that can move now. */
  async endUnused(): Promise<void> {
    const { unload_after: minutes } = this.parts.settings();
    const unused = this.list().filter((loan) => minutes > 0 && loan.unusedMs >= minutes * 60_000);
    const moving = this.list().filter(({ isDueToMove }) => isDueToMove);
    await Promise.all([
      ...unused.map((loan) => loan.close(new PeerError('unused', minutes))),
      ...moving.map((loan) => this.recall(loan, 'compiled')),
    ]);
  }

  /** Ends the loans of the models and adapters that are named, or else of those that are no longer approved. */
  async withdraw(isWithdrawn = (id: string): boolean => !this.isApproved(id)): Promise<void> {
    const loans = this.list().filter(({ model, stage }) =>
      [model.id, ...stage.adapters.ids].some(isWithdrawn),
    );
    await Promise.all(loans.map((loan) => this.recall(loan, 'withdrawn')));
  }

  private isApproved(id: string): boolean {
    return this.approved()?.includes(id) ?? true;
  }

  private checkPolicy(modelId: string): void {
    const reason = this.parts.whyNot();
    if (reason) throw new PeerError(reason);
    if (!this.isApproved(modelId)) throw new PeerError('not_approved');
  }

  private async checkAllowed(): Promise<void> {
    if (await this.parts.isMetered()) throw new PeerError('metered');
  }

  private async fetchManifest(link: Link, id: string): Promise<void> {
    const { store, supply } = this.parts;
    const fetcher = new Fetcher(link, id);
    // The peer is asked even if the manifest is here. Its answer shows that it has the model, and shares it.
    const bytes = await fetcher.manifestBytes();
    if (supply.missing([{ hash: id, bytes }]).length === 0) return;
    const watch = { signal: link.bulk.ended, checkAllowed: () => this.checkAllowed() };
    await store.blobs.write([await fetcher.manifest(watch)]);
    store.noteFetched([id]);
  }

  /** A requester's adapter. Only the files for the loan's layers are fetched, within the disk limit. */
  private adapterOf(model: Model, loan: Loan): Adapter {
    if (!isAdapterModel(model)) throw misfit('it is no adapter');
    checkBase(model.manifest, loan.model);
    const { supply } = this.parts;
    const checkAllowed = (): Promise<void> => this.checkAllowed();
    const provide: Adapter['provide'] = async (range, watch) => {
      const files = filesOfPart(model.manifest, range);
      const release = await this.files.hold(model.id, files);
      try {
        await supply.provide(model, files, {
          ...supply.reporting(model, files, watch),
          checkAllowed,
        });
        return release;
      } catch (error) {
        await release();
        throw error;
      }
    };
    return { ...model, staysHere: () => false, provide };
  }

  private loanFor(model: Model, part: Part, peerName: string): Loan {
    const { store, supply, settings } = this.parts;
    this.checkPolicy(model.id);
    const ofModel = [...this.loans].filter((loan) => loan.model.id === model.id);
    const shared = ofModel.find(
      (loan) => isDeepStrictEqual(loan.part, part) && (!model.forAdapters || loan.stage.isOnCpu),
    );
    if (shared) return shared;

    const { manifest } = model;
    const isOneStage = 'stages' in manifest ? part.end === part.start + 1 : !isAdapterModel(model);
    if (part.start >= part.end || part.end > manifest.blocks.length || !isOneStage)
      throw new PeerError('no_such_stage', part.start, part.end);
    const layers = layerCount(
      [...ofModel.map((loan) => loan.part), part].flatMap((held) => blocksOf(manifest, held)),
    );
    const { max_layers: maxLayers } = settings();
    if (maxLayers !== null && layers > maxLayers)
      throw new PeerError('layer_limit', layers, maxLayers);
    const loan = new Loan(this.reserve(model, part, peerName), {
      blobs: store.blobs,
      supply,
      files: this.files,
      checkAllowed: () => this.checkAllowed(),
      runSeconds: () => settings().lend_run_seconds,
    });
    this.loans.add(loan);
    for (const reservation of loan.stage.reservations) reservation.recall = () => this.recall(loan);
    onAbort(loan.ended, () => {
      this.withheld.note(peerName, loan.ended.reason);
      this.loans.delete(loan);
      const closed: Promise<void> = loan.stage.close().finally(() => this.closing.delete(closed));
      this.closing.add(closed);
    });
    return loan;
  }

  private reserve(model: Model, part: Part, peerName: string): LocalStage {
    const { stages } = this.parts;
    const [spareBytes, beforeBytes] = [this.parts.spareBytes(), stages.ledger.reservedBytes];
    const terms = {
      runSeconds: () => this.parts.settings().lend_run_seconds,
      spareBytes: this.parts.spareBytes,
      mayStore: (bytes) => this.files.hasRoomFor(bytes),
      holdCopies: (copies) => this.files.holdCopies(copies),
      onLoaded: () => this.files.trim(),
    } satisfies Terms;
    const stage = at(stages.reserve(model, [part], { name: peerName, terms }), 0);
    const neededBytes = stages.ledger.reservedBytes - beforeBytes;
    if (neededBytes <= spareBytes) return stage;
    void stage.close();
    throw new PeerError('no_spare_memory', neededBytes, spareBytes);
  }
}
