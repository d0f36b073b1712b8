import type { z } from 'zod';
import type { StagecoachError } from '../../../shared/errors.ts';
import type { Work } from '../../../shared/lending.ts';
import { onAbort, unlessAborted } from '../../../shared/waiting.ts';
import type { Link } from '../links/links.ts';
import {
  CHAIN_FROM,
  CHAIN_TO,
  END_LEASE,
  LEASE,
  LEASE_LIFETIME_MS,
  RENEW,
  RENEW_INTERVAL_MS,
  toldFigures,
  WAIT_FOR_SLOT,
} from '../methods.ts';
import { PeerError, type Reason } from '../peer-errors.ts';
import type { Forwarding } from './forwarding.ts';
import { Lease } from './lease.ts';
import type { Loan } from './loan.ts';

const MAX_LEASES_PER_LINK = 128;

export interface Grantor {
  /** Checks a request and fetches its manifest. It then calls `grant`, with a function that finds or makes the loan. */
  readonly consider: (
    request: z.infer<typeof LEASE.request>,
    grant: (findLoan: () => Loan) => Promise<unknown>,
  ) => Promise<void>;
  readonly end: (loan: Loan, reason: StagecoachError) => Promise<void>;
  readonly count: (work: Work) => void;
}

/** Answers one peer's requests for leases, and ends them when it goes. */
export function answerLeases(
  link: Link,
  forwarding: Forwarding,
  { consider, end, count }: Grantor,
): void {
  const { control, peerId } = link;
  // A lease that has ended stays listed until it expires, so that its holder can learn why.
  const leases = new Map<string, { lease: Lease; expiry: NodeJS.Timeout }>();
  const latestOpening = new WeakMap<Lease, unknown>();
  const drop = async (id: string, reason: Reason): Promise<void> => {
    const { lease, expiry } = leases.get(id) ?? {};
    leases.delete(id);
    clearTimeout(expiry);
    forwarding.closeInbox(peerId, id);
    lease?.end(new PeerError(reason));
    if (lease?.loan.leases === 0) await end(lease.loan, new PeerError(reason));
  };
  const held = (id: string): { lease: Lease; expiry: NodeJS.Timeout } => {
    const entry = leases.get(id);
    if (!entry) throw new PeerError('expired');
    entry.lease.ended.throwIfAborted();
    return entry;
  };
  control.handle(LEASE, async (request) => {
    const { lease: id } = request;
    link.usedAtMs = performance.now();
    await consider(request, (findLoan) => {
      control.ended.throwIfAborted();
      if (leases.has(id) || leases.size >= MAX_LEASES_PER_LINK)
        throw new PeerError('too_many_leases');
      const lease = new Lease(findLoan(), peerId, count, control.onFailure);
      const expiry = setTimeout(() => void drop(id, 'expired'), LEASE_LIFETIME_MS);
      leases.set(id, { lease, expiry });
      // A refusal in this reply lets the requester plan without this host before anything loads.
      return unlessAborted(lease.loan.accepted, lease.ended);
    });
    return {};
  });
  control.handle(RENEW, async ({ lease: id, kept, seen_bytes: seenBytes }) => {
    const { lease, expiry } = held(id);
    const { loan } = lease;
    for (const used of [link, lease.inbox?.link, lease.outlet?.link])
      if (used) used.usedAtMs = performance.now();
    expiry.refresh();
    if (kept) loan.keep();
    if (seenBytes !== undefined)
      await loan.untilProgress(seenBytes, RENEW_INTERVAL_MS, lease.ended);
    const { stage, fetchedBytes, neededBytes, quantization } = loan;
    if (!loan.isReady)
      return { state: 'loading' as const, fetched_bytes: fetchedBytes, total_bytes: neededBytes };
    await stage.refresh();
    return { state: 'ready' as const, figures: toldFigures(stage.figures()), quantization };
  });
  control.handle(WAIT_FOR_SLOT, async ({ lease: id, sequence }) => ({
    is_waiting: !(await held(id).lease.waitForSlot(sequence)),
  }));
  control.handle(CHAIN_FROM, ({ lease: id, peer }) => {
    held(id).lease.inbox = forwarding.openInbox(peerId, id, peer);
    return {};
  });
  control.handle(CHAIN_TO, async ({ lease: id, peer, next_lease: next }) => {
    const { lease } = held(id);
    const opening = forwarding.openOutlet(peerId, peer, next);
    latestOpening.set(lease, opening);
    const outlet = await opening;
    // A slow dial for the route before must not displace the outlet of this one.
    if (latestOpening.get(lease) === opening) lease.outlet = outlet;
    return { rtt_ms: outlet.rttMs };
  });
  control.handle(END_LEASE, ({ lease }) => drop(lease, 'given_back').then(() => ({})));
  control.onLeaseStream((id) => {
    const lease = leases.get(id)?.lease;
    if (lease?.loan.isReady) lease.serve(control.openLeaseStream(id));
  });
  onAbort(control.ended, () => {
    for (const id of leases.keys()) void drop(id, 'given_back');
  });
}
