// Which links a host keeps. Adverts travel by gossip, so a few links serve a network of any size.

/** Up to nine hosts all link with each other. */
export const NEIGHBOURS = 8;
export const MAX_LINKS = 30;
/** A link that was used within this time may carry a lease, since leases are renewed more often. */
const IN_USE_MS = 10_000;
const UNWANTED_MS = 30_000;

export interface LinkFacts {
  readonly peerId: string;
  /** Whether this host dialled the link. */
  readonly isOwn: boolean;
  readonly unusedMs: number;
}

/** A pseudo-random rank of a pair. It is symmetric, so two hosts mostly choose each other. */
function affinity(a: string, b: string): number {
  const mixed = Math.imul(parseInt(a.slice(0, 8), 16) ^ parseInt(b.slice(0, 8), 16), 0x9e3779b1);
  return Math.imul(mixed ^ (mixed >>> 15), 0x85ebca6b) >>> 0;
}

export function neighboursOf(ownId: string, online: Iterable<string>): string[] {
  return [...online]
    .map((id) => ({ id, rank: affinity(ownId, id) }))
    .sort((a, b) => a.rank - b.rank)
    .slice(0, NEIGHBOURS)
    .map(({ id }) => id);
}

/** The links to close, given the oldest first: doubles, those that nobody wants, and any too many. */
export function surplusLinks<Link extends LinkFacts>(
  ownId: string,
  links: readonly Link[],
  wanted: ReadonlySet<string>,
): Link[] {
  // Of two hosts that dialled each other, the one with the higher id gives way.
  const isDouble = (link: Link, index: number): boolean =>
    links.some(
      (other, otherIndex) =>
        other.peerId === link.peerId && (other.isOwn ? otherIndex > index : ownId > link.peerId),
    );
  const needless = links.filter(
    (link, index) =>
      link.isOwn &&
      link.unusedMs >=
        (isDouble(link, index) ? IN_USE_MS : wanted.has(link.peerId) ? Infinity : UNWANTED_MS),
  );
  const others = links
    .filter((link) => !needless.includes(link))
    .sort(
      (a, b) =>
        Number(wanted.has(a.peerId)) - Number(wanted.has(b.peerId)) || b.unusedMs - a.unusedMs,
    );
  return [...needless, ...others.slice(0, Math.max(others.length - MAX_LINKS, 0))];
}
