import { isDeepStrictEqual } from 'node:util';
import type { z } from 'zod';
import { StagecoachError } from '../../shared/errors.ts';
import { at } from '../../shared/lists.ts';
import type { Settings } from '../../shared/settings.ts';
import { onAbort } from '../../shared/waiting.ts';
import type { Verdict } from '../machine/lending-policy.ts';
import { layerCount, type Model } from '../models/manifest.ts';
import { blocksOf, type Part } from '../models/part.ts';
import type { Store } from '../models/store.ts';
import type { LocalStages } from '../stages/local-stages.ts';
import type { Berth } from '../stages/stage.ts';
import { Lease } from './lease.ts';
import type { Link } from './links.ts';
import { Loan } from './loan.ts';
import { END_LEASE, LEASE, LEASE_LIFETIME_MS, RENEW, type Advert } from './methods.ts';
import { fetchManifest } from './transfer.ts';

const MAX_LEASES_PER_LINK = 128;

function refusal(message: string): StagecoachError {
  return new StagecoachError('lease_refused', message, 'Try again; the route is planned afresh.');
}

export interface LenderParts {
  readonly store: Store;
  readonly stages: LocalStages;
  readonly settings: () => Settings;
  readonly verdict: () => Verdict;
}

/** Grants and ends leases, as this host's policy and ledger allow. */
export class Lender {
  private readonly loans = new Set<Loan>();
  private readonly closing = new Set<Promise<void>>();

  constructor(private readonly parts: LenderParts) {}

  offer(): Omit<Advert, 'name' | 'version'> {
    const { stages, settings, verdict } = this.parts;
    return {
      contributing: verdict().lends,
      free_bytes: stages.ledger.freeBytes,
      max_layers: settings().max_layers,
      loaded: [...this.loans].map(({ model, part }) => ({ model: model.id, part })),
    };
  }

  attend(link: Link, peerName: () => string): void {
    const { control } = link;
    // A lease that has ended stays listed until it expires, so that its holder can learn why.
    const leases = new Map<string, { lease: Lease; expiry: NodeJS.Timeout }>();
    const drop = async (id: string, reason: string): Promise<void> => {
      const { lease, expiry } = leases.get(id) ?? {};
      leases.delete(id);
      clearTimeout(expiry);
      lease?.end(refusal(reason));
      if (lease?.loan.leases === 0) await this.end(lease.loan, refusal(reason));
    };
    control.handle(LEASE, async (request) => {
      const model = await this.fetchModel(link, request);
      control.ended.throwIfAborted();
      if (leases.has(request.lease) || leases.size >= MAX_LEASES_PER_LINK)
        throw refusal('That is one lease too many.');
      const lease = new Lease(this.loanFor(link, model, request.part, peerName()));
      const stopListening = onAbort(lease.loan.ended, () =>
        lease.end(lease.loan.ended.reason as StagecoachError),
      );
      onAbort(lease.ended, stopListening);
      const expiry = setTimeout(
        () => void drop(request.lease, 'The lease expired.'),
        LEASE_LIFETIME_MS,
      );
      leases.set(request.lease, { lease, expiry });
      return {};
    });
    control.handle(RENEW, async ({ lease: id }) => {
      const entry = leases.get(id);
      if (!entry) throw refusal('The lease has expired.');
      entry.lease.ended.throwIfAborted();
      entry.expiry.refresh();
      const { stage, fetchedBytes, neededBytes } = entry.lease.loan;
      if (!stage)
        return { state: 'loading' as const, fetched_bytes: fetchedBytes, total_bytes: neededBytes };
      await stage.refresh();
      return { state: 'ready' as const, figures: stage.figures() };
    });
    control.handle(END_LEASE, ({ lease }) =>
      drop(lease, 'The lease was given back.').then(() => ({})),
    );
    control.onLeaseStream((id) => {
      const lease = leases.get(id)?.lease;
      if (lease?.loan.stage) lease.serve(control.openLeaseStream(id), lease.loan.stage);
    });
    onAbort(control.ended, () => {
      for (const id of leases.keys()) void drop(id, 'The link was lost.');
    });
  }

  /** The loans, in the order in which `reclaim` ends them: longest unused first. */
  list(): Loan[] {
    return [...this.loans].sort((a, b) => a.lastUsedMs - b.lastUsedMs);
  }

  /** Resolves when its memory is back. */
  async endLoanOf(berth: Berth, reason: string): Promise<void> {
    const loan = this.list().find((candidate) => candidate.berth === berth);
    if (loan) await this.end(loan, refusal(reason));
  }

  /** Ends every loan, or as many as it takes for `isEnough`. Resolves when their memory is back. */
  async reclaim(reason: string, isEnough = (): boolean => false): Promise<void> {
    for (const loan of this.list()) {
      if (!isEnough()) await this.end(loan, refusal(reason));
    }
    await Promise.all(this.closing);
  }

  private checkPolicy(): void {
    const { lends, reason } = this.parts.verdict();
    if (!lends) throw refusal(`The peer is not lending: ${reason}`);
  }

  private async fetchModel(
    { bulk }: Link,
    { model: id, name }: z.infer<typeof LEASE.request>,
  ): Promise<Model> {
    const { store } = this.parts;
    this.checkPolicy();
    const unpin = await store.pin([id]);
    try {
      await fetchManifest({ bulk, blobs: store.blobs, model: id, signal: bulk.ended });
      const manifest = await store.manifest(id);
      await store.rememberLent(id);
      return { id, name, manifest, isPrivate: false };
    } finally {
      unpin();
    }
  }

  private loanFor({ bulk }: Link, model: Model, part: Part, peerName: string): Loan {
    const { store, stages, settings } = this.parts;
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
    const berth = at(stages.reserve(model, [part], peerName), 0);
    const loan = new Loan(model, part, berth, { bulk, blobs: store.blobs, model: model.id });
    this.loans.add(loan);
    onAbort(loan.ended, () => void this.end(loan, loan.ended.reason as StagecoachError));
    return loan;
  }

  private async end(loan: Loan, reason: StagecoachError): Promise<void> {
    if (!this.loans.delete(loan)) return;
    const closed = loan.close(reason);
    this.closing.add(closed);
    await closed;
    this.closing.delete(closed);
  }
}
