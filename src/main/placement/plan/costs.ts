// What a plan minimises: the seconds to set a route up, and then to serve a few chats on it.
import { LRUCache } from 'lru-cache';
import { PREFILL_CHUNK_TOKENS } from '../../../shared/decoder/state.ts';
import { at, greatest, sum } from '../../../shared/lists.ts';
import { MIB } from '../../../shared/sizes.ts';
import { usesOfFiles } from '../../machine/block-totals.ts';
import { poolBytesOf, ramBytesOf, type Charge } from '../../machine/charge.ts';
import { estimateCharge, type WorkerKind } from '../../machine/estimate.ts';
import { blobsOfBlocks, totalBytes, type BlobRef, type Manifest } from '../../models/manifest.ts';
import { bytesAcross, MOST_SLOTS, type Part } from '../../models/part.ts';
import { prefillBytes } from '../../models/reads.ts';
import type { Capacity, RatedDevice } from './capacity.ts';

const PROMPT_TOKENS = 2_000;
const NEW_TOKENS = 1_000;
/** For a step to reach a worker and come back, on top of any link. */
const WORKER_CALL_MS = 0.3;
export const WORKER_START_S = 0.5;
const LOAD_BYTES_PER_S = 500e6;
/** A lender stores the manifest too. That of a model of 100 layers is smaller than this. */
const MANIFEST_BYTES = MIB;
/** Peers name their own devices, so there may be any number of kinds. */
const MAX_WORKER_KINDS = 16;

/** What a part takes of a PC's RAM, and of its device's own memory. */
interface Need {
  readonly ramBytes: number;
  readonly poolBytes: number;
}

/** The time and memory that any range of a model's blocks costs. A plan asks thousands of times. */
export class Costs {
  private static readonly known = new WeakMap<Manifest, Costs>();
  /** For each cut, the bytes that the blocks before it store, and a token's work in each phase. */
  private readonly storedBefore = [0];
  private readonly readBefore = [0];
  private readonly prefillBefore = [0];
  /** On a lender's disk: the files that layers share, the most that one layer adds, and its unpacked copies. */
  private readonly diskBytes: Readonly<Record<'shared' | 'layer' | 'unpacked', number>>;
  /** For each cut, the bytes of one token that cross it. Only decoders declare them. */
  private readonly across: number[];
  private readonly needs = new LRUCache<string, (part: Part) => Need>({ max: MAX_WORKER_KINDS });

  private constructor(private readonly manifest: Manifest) {
    const isDeclared = manifest.blocks.some(({ activations }) => activations.length > 0);
    this.across = isDeclared ? manifest.blocks.map((_, cut) => bytesAcross(manifest, cut)) : [];
    const uses = usesOfFiles(manifest);
    manifest.blocks.forEach((block, index) => {
      // A file that several blocks have, such as a rotary table, is spread over them.
      const shares = blobsOfBlocks([block]).map(({ hash, bytes }) => bytes / (uses.get(hash) ?? 1));
      this.storedBefore.push(at(this.storedBefore, index) + sum(shares));
      this.readBefore.push(at(this.readBefore, index) + block.read_bytes);
      const work = prefillBytes(block, PREFILL_CHUNK_TOKENS);
      this.prefillBefore.push(at(this.prefillBefore, index) + work);
    });
    const layers = manifest.blocks.filter((block) => block.layers > 0);
    const isOwn = ({ hash }: BlobRef): boolean => uses.get(hash) === 1;
    this.diskBytes = {
      shared: MANIFEST_BYTES + totalBytes(blobsOfBlocks(layers).filter((file) => !isOwn(file))),
      layer: greatest([1, ...layers.map((one) => totalBytes(blobsOfBlocks([one]).filter(isOwn)))]),
      // The runtime's own copies of those files are no smaller.
      unpacked: greatest([
        0,
        ...layers.map(({ footprint: one }) => (one?.for_kernels ? one.packed_bytes : 0)),
      ]),
    };
  }

  static of(manifest: Manifest): Costs {
    let costs = Costs.known.get(manifest);
    if (!costs) Costs.known.set(manifest, (costs = new Costs(manifest)));
    return costs;
  }

  storedBytes(start: number, end: number): number {
    return (this.storedBefore[end] ?? NaN) - (this.storedBefore[start] ?? NaN);
  }

  /** How many layers surely fit in some bytes of a disk. Without our kernels, tiles are unpacked there too. */
  layersWithin(bytes: number, hasKernels: boolean): number {
    const { shared, layer, unpacked } = this.diskBytes;
    return Math.floor((bytes - shared) / (layer + (hasKernels ? 0 : unpacked)));
  }

  /** All the time that a stage costs if it must first be started. */
  newStageSeconds(host: Capacity, device: RatedDevice, start: number, end: number): number {
    return (
      WORKER_START_S +
      this.setupSeconds(host, start, end) +
      this.travelSeconds(host, start, end) +
      this.computeSeconds(device, start, end)
    );
  }

  /** The time to load blocks, and first to fetch those that the host lacks. */
  private setupSeconds({ stored, networkBytesPerS }: Capacity, start: number, end: number): number {
    const bytes = this.storedBytes(start, end);
    let lackingBytes = bytes;
    for (const range of stored) {
      const from = Math.max(range[0], start);
      const to = Math.min(range[1], end);
      if (from < to) lackingBytes -= this.storedBytes(from, to);
    }
    return bytes / LOAD_BYTES_PER_S + Math.max(lackingBytes, 0) / networkBytesPerS;
  }

  computeSeconds(device: RatedDevice, start: number, end: number): number {
    const readBytes = (this.readBefore[end] ?? NaN) - (this.readBefore[start] ?? NaN);
    const promptBytes = (this.prefillBefore[end] ?? NaN) - (this.prefillBefore[start] ?? NaN);
    return (
      (NEW_TOKENS * readBytes) / device.decodeBytesPerS +
      (PROMPT_TOKENS * promptBytes) / device.prefillBytesPerS
    );
  }

  /** The time that one new token spends on a stage, and on its way there and back. */
  tokenSeconds(host: Capacity, device: RatedDevice, start: number, end: number): number {
    const readBytes = (this.readBefore[end] ?? NaN) - (this.readBefore[start] ?? NaN);
    return readBytes / device.decodeBytesPerS + this.travelSeconds(host, start, end) / NEW_TOKENS;
  }

  /** The time for every step to go to a stage and come back. */
  travelSeconds({ peer, rttMs, networkBytesPerS }: Capacity, start: number, end: number): number {
    const tokenBytes = peer === null ? 0 : (this.across[start] ?? 0) + (this.across[end] ?? 0);
    const sendingSeconds = (tokenBytes * (NEW_TOKENS + PROMPT_TOKENS)) / networkBytesPerS;
    return (NEW_TOKENS * (rttMs + WORKER_CALL_MS)) / 1000 + sendingSeconds;
  }

  /** Gives the ledger's own estimate for any part on one kind of worker, and remembers each answer. */
  needsOn(worker: WorkerKind): (part: Part) => Need {
    const kind = [worker.type, worker.ep, worker.pool, worker.isOutside, worker.hasKernels].join();
    const needs = this.needs.get(kind) ?? rememberingNeeds(this.manifest, worker);
    this.needs.set(kind, needs);
    return needs;
  }
}

/** The time that a device takes for each byte that a token reads, experts apart. */
export function secondsPerByte(device: RatedDevice): number {
  return NEW_TOKENS / device.decodeBytesPerS + PROMPT_TOKENS / device.prefillBytesPerS;
}

function rememberingNeeds(manifest: Manifest, worker: WorkerKind): (part: Part) => Need {
  // By sizing, start and length. Making a key of text took a tenth of a plan's time.
  const bySizing = new Map<number, Need[][]>();
  return (part) => {
    const sizing = part.context * (MOST_SLOTS + 1) + part.slots;
    let byStart = bySizing.get(sizing);
    if (!byStart) bySizing.set(sizing, (byStart = manifest.blocks.map(() => [])));
    const byLength = byStart[part.start] ?? [];
    return (byLength[part.end - part.start] ??= needOf(estimateCharge(manifest, part, worker)));
  };
}

function needOf(charge: Charge): Need {
  return { ramBytes: ramBytesOf(charge), poolBytes: poolBytesOf(charge) };
}
