import type { z } from 'zod';
import { sum } from '../../../shared/lists.ts';
import { ignore } from '../../../shared/waiting.ts';
import type { Link } from '../links/links.ts';
import { FORWARD, MAX_PEER_TENSOR_BYTES } from '../methods.ts';
import { forwardFailed, Inbox } from './inbox.ts';
import type { Parcel } from './parcel.ts';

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
