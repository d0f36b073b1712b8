import type { z } from 'zod';
import { StagecoachError } from '../../../shared/errors.ts';
import { sum } from '../../../shared/lists.ts';
import { ignore, onAbort, settlesWithin, unlessAborted } from '../../../shared/waiting.ts';
import type { Link } from '../links/links.ts';
import { FORWARD, MAX_PEER_TENSOR_BYTES } from '../methods.ts';
import type { Parcel } from './parcel.ts';

const MAX_PARCELS = 256;
/** Less than a requester waits for a reply, so that the lender before this one can't make it look frozen. */
const WAIT_MS = 150_000;

/** What the lender before has handed a lease. A parcel may come before the run that it is for. */
export class Inbox {
  /** Undefined while the sender is this host itself, or has yet to show itself. */
  link: Link | undefined;
  private readonly parcels = new Map<number, Parcel>();
  private readonly closing = new AbortController();
  private arrived: () => void = ignore;
  private stopWatching: () => void = ignore;

  constructor(readonly sender: string) {}

  /** A tensor keeps the whole message that it came in, whatever else that held. */
  get bytes(): number {
    const tensors = [...this.parcels.values()].flatMap((parcel) => parcel.tensors);
    const buffers = new Set(tensors.map(({ data }) => data.buffer));
    return sum([...buffers].map(({ byteLength }) => byteLength));
  }

  put(number: number, parcel: Parcel, link: Link | undefined): void {
    this.closing.signal.throwIfAborted();
    if (number === 0) {
      this.link = link;
      this.stopWatching();
      this.stopWatching = onAbort(link?.control.ended, () => this.close('Their link was lost.'));
      return;
    }
    this.parcels.set(number, parcel);
    if (this.parcels.size > MAX_PARCELS) this.close('Too many were waiting.');
    this.arrived();
  }

  /** Runs come in the order of their numbers, so earlier parcels are of cancelled ones. */
  async take(number: number, signal: AbortSignal): Promise<Parcel> {
    const control = this.link?.control;
    if (control) control.watchers += 1;
    try {
      for (const untilMs = performance.now() + WAIT_MS; ;) {
        const parcel = this.parcels.get(number);
        for (const other of this.parcels.keys()) if (other <= number) this.parcels.delete(other);
        if (parcel) return parcel;
        this.closing.signal.throwIfAborted();
        const next = unlessAborted(
          new Promise<void>((resolve) => (this.arrived = resolve)),
          signal,
        );
        if (!(await settlesWithin(next, untilMs - performance.now()))) this.close('None came.');
        signal.throwIfAborted();
      }
    } finally {
      if (control) control.watchers -= 1;
    }
  }

  close(why: string): void {
    this.closing.abort(forwardFailed(why));
    this.parcels.clear();
    this.stopWatching();
    this.arrived();
  }
}

/** The way from a lease to the next one of its route. */
export interface Outlet {
  /** Undefined if that is on this host too. */
  readonly link: Link | undefined;
  readonly rttMs: number;
  readonly send: (number: number, parcel: Parcel) => void;
}

/** Carries hidden states between this host's leases and those of other lenders. */
export class Forwarding {
  private readonly inboxes = new Map<string, Inbox>();

  constructor(
    private readonly ownId: string,
    private readonly linkTo: (id: string) => Promise<Link>,
  ) {}

  attend(link: Link): void {
    link.control.handle(FORWARD, (message) => {
      this.deliver(message, link);
      return {};
    });
  }

  /** In place of any that the lease had. */
  openInbox(requester: string, lease: string, sender: string): Inbox {
    this.closeInbox(requester, lease);
    const inbox = new Inbox(sender);
    this.inboxes.set(`${requester}/${lease}`, inbox);
    return inbox;
  }

  closeInbox(requester: string, lease: string): void {
    this.inboxes.get(`${requester}/${lease}`)?.close('The route has changed.');
    this.inboxes.delete(`${requester}/${lease}`);
  }

  /** Resolves once the other lender has shown that it expects this one. */
  async openOutlet(requester: string, peer: string, lease: string): Promise<Outlet> {
    const link = peer === this.ownId ? undefined : await this.linkTo(peer);
    const send = async (number: number, parcel: Parcel): Promise<void> => {
      const message = { ...parcel, requester, lease, number };
      if (link) await link.control.request(FORWARD, message);
      else this.deliver(message, undefined);
    };
    const startMs = performance.now();
    await send(0, { tensors: [] });
    return {
      link,
      rttMs: performance.now() - startMs,
      // If it fails, the link or the inbox has ended, and the other lender tells the requester.
      send: (number, parcel) => void send(number, parcel).catch(ignore),
    };
  }

  private deliver(
    { requester, lease, number, ...parcel }: z.infer<typeof FORWARD.request>,
    link: Link | undefined,
  ): void {
    const inbox = this.inboxes.get(`${requester}/${lease}`);
    if (inbox?.sender !== (link?.peerId ?? this.ownId)) throw forwardFailed('None were expected.');
    inbox.put(number, parcel, link);
    const ofSender = [...this.inboxes.values()].filter(({ sender }) => sender === inbox.sender);
    if (sum(ofSender.map(({ bytes }) => bytes)) > MAX_PEER_TENSOR_BYTES)
      inbox.close('Too much was waiting.');
  }
}

/** On this code, a requester blames nobody, and carries the hidden states itself. */
export function forwardFailed(why: string): StagecoachError {
  const message = `Hidden states did not get from one peer to the next. ${why}`;
  return new StagecoachError('forward_failed', message, 'Try again.');
}
