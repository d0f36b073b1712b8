import type { z } from 'zod';
import { invalidStep } from '../../../shared/decoder/step.ts';
import type { Work } from '../../../shared/lending.ts';
import { onAbort, unlessAborted } from '../../../shared/waiting.ts';
import type { Link } from '../links/links.ts';
import {
  ADD_ADAPTER,
  CHAIN_FROM,
  CHAIN_TO,
  DROP_ADAPTER,
  END_LEASE,
  LEASE,
  RENEW,
  RENEW_INTERVAL_MS,
  toldFigures,
  WAIT_FOR_SLOT,
} from '../methods.ts';
import { PeerError, type Reason } from '../peer-errors.ts';
import type { Forwarding } from './forwarding.ts';
import { Lease } from './lease.ts';
import type { FindAdapter } from './lent-adapters.ts';
import type { Loan } from './loan.ts';

const MAX_LEASES_PER_LINK = 128;

/** Checks a request and fetches its manifest. It then calls `grant`, with a function that finds or makes the loan. */
type Consider = (
  request: z.infer<typeof LEASE.request>,
  grant: (findLoan: () => Loan) => Promise<unknown>,
) => Promise<void>;

/** Answers one peer's requests about leases, and ends its leases when it goes. */
export function answerLeases(
  link: Link,
  forwarding: Forwarding,
  count: (work: Work) => void,
  consider: Consider,
  finderOf: (request: z.infer<typeof ADD_ADAPTER.request>, loan: Loan) => FindAdapter,
): void {
  const { control, peerId } = link;
  // A lease that has ended stays listed until it expires, so that its holder can learn why.
  const leases = new Map<string, Lease>();
  const drop = async (id: string, reason: Reason): Promise<void> => {
    const lease = leases.get(id);
    leases.delete(id);
    forwarding.closeInbox(peerId, id);
    await lease?.close(new PeerError(reason));
  };
  const held = (id: string): Lease => {
    const lease = leases.get(id);
    if (!lease) throw new PeerError('expired');
    lease.ended.throwIfAborted();
    return lease;
  };
  control.handle(LEASE, async (request) => {
    const { lease: id } = request;
    link.usedAtMs = performance.now();
    await consider(request, (findLoan) => {
      control.ended.throwIfAborted();
      if (leases.has(id) || leases.size >= MAX_LEASES_PER_LINK)
        throw new PeerError('too_many_leases');
      const lease = new Lease(findLoan(), count, () => void drop(id, 'expired'));
      leases.set(id, lease);
      // A refusal in this reply lets the requester plan without this host before anything loads.
      return unlessAborted(lease.loan.accepted, lease.ended);
    });
    return {};
  });
  control.handle(RENEW, async ({ lease: id, kept, seen_bytes: seenBytes }) => {
    const { loan, inbox, outlet, expiry, ended } = held(id);
    for (const used of [link, inbox?.link, outlet?.link])
      if (used) used.usedAtMs = performance.now();
    expiry.refresh();
    if (kept) loan.keep();
    if (seenBytes !== undefined) await loan.untilProgress(seenBytes, RENEW_INTERVAL_MS, ended);
    const { stage, fetchedBytes, neededBytes, quantization } = loan;
    if (!loan.isReady)
      return { state: 'loading' as const, fetched_bytes: fetchedBytes, total_bytes: neededBytes };
    await stage.refresh();
    return { state: 'ready' as const, figures: toldFigures(stage.figures()), quantization };
  });
  control.handle(ADD_ADAPTER, (request) => {
    const { adapters, loan } = held(request.lease);
    if (!loan.isReady) throw invalidStep('The stage is still loading.');
    return adapters.add(request.adapter, finderOf(request, loan));
  });
  control.handle(DROP_ADAPTER, async ({ lease: id, adapter }) => {
    await held(id).adapters.drop(adapter);
    return {};
  });
  control.handle(WAIT_FOR_SLOT, async ({ lease: id, sequence }) => ({
    is_waiting: !(await held(id).waitForSlot(sequence)),
  }));
  control.handle(CHAIN_FROM, ({ lease: id, peer }) => {
    held(id).inbox = forwarding.openInbox(peerId, id, peer);
    return {};
  });
  control.handle(CHAIN_TO, async ({ lease: id, peer, next_lease: next }) => {
    const lease = held(id);
    const turn = ++lease.outletsAsked;
    const outlet = await forwarding.openOutlet(peerId, peer, next);
    // A slow dial for the route before must not displace the outlet of this one.
    if (turn === lease.outletsAsked) lease.outlet = outlet;
    return { rtt_ms: outlet.rttMs };
  });
  control.handle(END_LEASE, ({ lease }) => drop(lease, 'given_back').then(() => ({})));
  control.onLeaseStream((id) => {
    const lease = leases.get(id);
    if (lease?.loan.isReady) lease.serve(control.openLeaseStream(id), control.onFailure);
  });
  onAbort(control.ended, () => {
    for (const id of leases.keys()) void drop(id, 'given_back');
  });
}
