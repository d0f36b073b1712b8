import type { z } from 'zod';
import { StagecoachError } from '../../../shared/errors.ts';
import { sum } from '../../../shared/lists.ts';
import { Changes, ignore, onAbort } from '../../../shared/waiting.ts';
import type { Link } from '../links/links.ts';
import { FORWARD, MAX_PEER_TENSOR_BYTES } from '../methods.ts';
import type { WireActivations } from './activations.ts';

const MAX_WAITING = 256;
/** Shorter than a requester's wait for a reply, so that a silent sender can't make this lender look frozen. */
const WAIT_MS = 150_000;

/** The activations that the lender before has forwarded to a lease. They may come before their run does. */
export class Inbox {
  /** Undefined if the sender is this host itself, or has sent nothing yet. */
  link: Link | undefined;
  private readonly waiting = new Map<number, WireActivations>();
  private readonly closing = new AbortController();
  private readonly arrivals = new Changes();
  private stopWatching: () => void = ignore;

  constructor(readonly sender: string) {}

  /** Counts whole messages, because a tensor keeps the message that it came in from being freed. */
  get bytes(): number {
    const tensors = [...this.waiting.values()].flatMap((activations) => activations.tensors);
    const buffers = new Set(tensors.map(({ data }) => data.buffer));
    return sum([...buffers].map(({ byteLength }) => byteLength));
  }

  put(number: number, activations: WireActivations, link: Link | undefined): void {
    this.closing.signal.throwIfAborted();
    if (number === 0) {
      this.link = link;
      this.stopWatching();
      this.stopWatching = onAbort(link?.control.ended, () => this.close('Their link was lost.'));
      return;
    }
    this.waiting.set(number, activations);
    if (this.waiting.size > MAX_WAITING) this.close('Too many were waiting.');
    this.arrivals.notify();
  }

  /** Runs come in the order of their numbers, so whatever has a lower number is of a cancelled run. */
  async take(number: number, signal: AbortSignal): Promise<WireActivations> {
    const { waiting, link, closing } = this;
    const isOver = (): boolean => {
      for (const other of waiting.keys()) if (other < number) waiting.delete(other);
      return waiting.has(number) || closing.signal.aborted;
    };
    if (link) link.control.watchers += 1;
    try {
      if (!isOver() && !(await this.arrivals.until(isOver, WAIT_MS, signal)))
        this.close('None came.');
    } finally {
      if (link) link.control.watchers -= 1;
    }
    const activations = waiting.get(number);
    waiting.delete(number);
    if (!activations) throw closing.signal.reason;
    return activations;
  }

  close(why: string): void {
    this.closing.abort(forwardFailed(why));
    this.waiting.clear();
    this.stopWatching();
    this.arrivals.notify();
  }
}

/** Sends a lease's results to the next lease of its route. */
export interface Outlet {
  /** Undefined if the next lease is on this host too. */
  readonly link: Link | undefined;
  readonly rttMs: number;
  readonly send: (number: number, activations: WireActivations) => void;
}

/** Forwards activations between this host's leases and those of other lenders. */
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

  /** Replaces any inbox that the lease had. */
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
    const send = async (number: number, activations: WireActivations): Promise<void> => {
      const message = { ...activations, requester, lease, number };
      if (!link) this.deliver(message, undefined);
      else if (number === 0) await link.control.request(FORWARD, message);
      else link.control.notify(FORWARD, message);
    };
    const startMs = performance.now();
    await send(0, { tensors: [] });
    return {
      link,
      rttMs: performance.now() - startMs,
      // If it fails, the link or the inbox has ended, and the other lender tells the requester.
      send: (number, activations) => void send(number, activations).catch(ignore),
    };
  }

  private deliver(
    { requester, lease, number, ...activations }: z.infer<typeof FORWARD.request>,
    link: Link | undefined,
  ): void {
    const inbox = this.inboxes.get(`${requester}/${lease}`);
    if (inbox?.sender !== (link?.peerId ?? this.ownId)) throw forwardFailed('None were expected.');
    inbox.put(number, activations, link);
    const ofSender = [...this.inboxes.values()].filter(({ sender }) => sender === inbox.sender);
    if (sum(ofSender.map(({ bytes }) => bytes)) > MAX_PEER_TENSOR_BYTES)
      inbox.close('Too much was waiting.');
  }
}

/** On this code, a requester blames nobody. If it recurs, the activations go through the requester. */
export function forwardFailed(why: string): StagecoachError {
  const message = `Hidden states did not get from one peer to the next. ${why}`;
  return new StagecoachError('forward_failed', message, 'Try again.');
}
