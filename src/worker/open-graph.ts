import { createHash } from 'node:crypto';
import fs from 'node:fs';
import path from 'node:path';
import type { DeviceInfo } from '../shared/devices.ts';
import { at, sum } from '../shared/lists.ts';
import { ignore } from '../shared/waiting.ts';
import { placementOf, placementSchema, type Placement } from './placement.ts';
import type { Runtime } from './runtime/library.ts';
import { openSession, type SessionSettings } from './runtime/open-session.ts';
import type { Session } from './runtime/session.ts';

/** Written last, so it marks an entry as whole. A compiled graph no longer shows its nodes. */
const PLACEMENTS = 'placements.json';

const graphFile = (entry: string, index: number): string => path.join(entry, `${index}.onnx`);

/** What a plugin made of some graphs: `FOLDER/GRAPHS/MAKER-PID-RANDOM/`, where the maker is plugin, driver and device. */
class CompiledGraphs {
  private readonly folder: string;
  private readonly maker: string;
  private readonly unsharedMark: string;

  constructor(folder: string, graphs: Uint8Array[], device: DeviceInfo, otherConditions: unknown) {
    const { id, driver, plugin } = device;
    const library = plugin && fs.statSync(plugin.path);
    // A graph names its weights by their hashes, so this covers them too.
    this.folder = path.join(folder, digest(...graphs));
    this.maker = digest(
      JSON.stringify([id, driver, plugin, library?.size, library?.mtimeMs, otherConditions]),
    );
    this.unsharedMark = path.join(folder, `${this.maker}-unshared`);
    fs.mkdirSync(this.folder, { recursive: true });
  }

  find(): { entry: string; placements: Placement[] } | undefined {
    for (const name of fs.readdirSync(this.folder).filter((one) => one.startsWith(this.maker))) {
      const entry = path.join(this.folder, name);
      try {
        const text = fs.readFileSync(path.join(entry, PLACEMENTS), 'utf8');
        return { entry, placements: placementSchema.array().parse(JSON.parse(text)) };
      } catch {
        // It is being written, or its writer died.
      }
    }
    return undefined;
  }

  /** A new entry to compile into. Another worker may be compiling the same graphs. */
  begin(): string {
    for (const name of fs.readdirSync(this.folder)) {
      const entry = path.join(this.folder, name);
      if (!name.startsWith(this.maker) || isAbandoned(entry)) this.discard(entry);
    }
    return fs.mkdtempSync(path.join(this.folder, `${this.maker}-${process.pid}-`));
  }

  /** False if a graph is missing, since a provider that compiles nothing writes nothing. */
  finish(entry: string, placements: readonly Placement[]): boolean {
    const isWhole = placements.every((_, index) => fs.existsSync(graphFile(entry, index)));
    if (isWhole) fs.writeFileSync(path.join(entry, PLACEMENTS), JSON.stringify(placements));
    else this.discard(entry);
    return isWhole;
  }

  /** Qualcomm's simulator, for one, compiles a shared context and then can't load it. */
  get canShare(): boolean {
    return !fs.existsSync(this.unsharedMark);
  }

  /** Holds for all of the stage's graphs, and for later loads, which would otherwise compile in vain. */
  stopSharing(): void {
    fs.writeFileSync(this.unsharedMark, '');
  }

  discard(entry: string): void {
    try {
      fs.rmSync(path.join(entry, PLACEMENTS), { force: true });
      fs.rmSync(entry, { recursive: true, force: true });
    } catch {
      // Windows refuses while another worker has it open. Without its placements it is not used again.
    }
  }
}

/** A compile is stopped by killing its worker, which leaves what it had written so far. */
function isAbandoned(entry: string): boolean {
  if (fs.existsSync(path.join(entry, PLACEMENTS))) return false;
  try {
    return !process.kill(Number(path.basename(entry).split('-')[1]), 0);
  } catch {
    return true;
  }
}

export interface OpenGraph {
  readonly session: Session;
  readonly placement: Placement;
  readonly fromCache: boolean;
}

/** Loads a graph on a device, from what was compiled before if that still loads. */
export async function openGraph(
  runtime: Runtime,
  graph: string | Uint8Array,
  settings: SessionSettings,
): Promise<OpenGraph> {
  return at(await openGraphs(runtime, [graph], settings), 0);
}

/**
 * The same for graphs that have their weights in common. A plugin compiles them into one context,
 * which holds the weights once, on the disk and in memory.
 */
export async function openGraphs(
  runtime: Runtime,
  given: readonly (string | Uint8Array)[],
  settings: SessionSettings,
  mayShare = true,
): Promise<OpenGraph[]> {
  const { request } = settings;
  const { info } = settings.device;
  // Imported only here, so that a worker on the CPU never loads ONNX's large schema.
  const tracer = info.ep === 'cpu' ? undefined : await import('./node-weights.ts');
  const segments = request.decoder?.fixed?.segments ?? [];
  const feeds = segments.flatMap((segment) => segment.feeds.map(({ name }) => name));
  const traced = tracer ? given.map((graph) => tracer.traceWeights(graph, feeds)) : [];
  const graphs = given.map((graph, index) => traced[index]?.graph ?? graph);
  // Intel's shared context holds no weights, but maps their files. So it is for a lone graph of a decoder too.
  const mapsWeights = info.ep === 'openvino' && request.decoder?.fixed !== undefined && mayShare;
  const isShared = graphs.length > 1 || mapsWeights;
  const sharingOf = (index: number): SessionSettings['sharing'] =>
    isShared ? { index, isLast: index === graphs.length - 1 } : undefined;
  const open = async (index: number, entry?: string): Promise<OpenGraph> => {
    // A precompiled part hides its weights, so the visible ones would give a wrong fraction.
    const weights = traced[index]?.isPrecompiled ? undefined : traced[index]?.weights;
    const storing = entry
      ? {
          compileTo: graphFile(entry, index),
          weightBytes: sum(weights?.values() ?? []),
          sharing: sharingOf(index),
        }
      : traced[index]?.isPrecompiled && { sharing: sharingOf(index) };
    const plain: [string | Uint8Array, SessionSettings] = [
      at(graphs, index),
      { ...settings, ...storing },
    ];
    const isIntels = info.ep === 'openvino' && traced[index]?.isPrecompiled;
    const opening = isIntels ? (await import('./openvino-graph.ts')).forOpenVino(...plain) : plain;
    const session = await openSession(runtime, ...opening);
    return { session, placement: placementOf(session, info.provider, weights), fromCache: false };
  };
  const reopen = (entry: string, placements: Placement[], fromCache: boolean): Opening =>
    openEach(graphs.length, async (index) => {
      const [file, sharing] = [graphFile(entry, index), sharingOf(index)];
      const own = mapsWeights
        ? { compiledFile: file }
        : { request: { ...request, weights_dir: null } };
      const placement = at(placements, index);
      const session = await openSession(runtime, file, { ...settings, ...own, sharing });
      return { session, placement, fromCache };
    });
  const folder = info.plugin && !traced.some((one) => one.isPrecompiled) && request.compiled_dir;
  if (!folder || !graphs.every((graph) => typeof graph !== 'string'))
    return openEach(graphs.length, open);

  const conditions = [runtime.version, request.provider_options, isShared];
  const cache = new CompiledGraphs(folder, graphs, info, conditions);
  const openApart = (): Opening =>
    openEach(graphs.length, async (index) =>
      at(await openGraphs(runtime, [at(given, index)], settings, false), 0),
    );
  if (isShared && !cache.canShare) return openApart();
  const kept = cache.find();
  if (kept) {
    // A driver can change without saying so, and then refuses what the old one compiled.
    const opened = await reopen(kept.entry, kept.placements, true).catch(ignore);
    if (opened) return opened;
    cache.discard(kept.entry);
  }
  const entry = cache.begin();
  try {
    if (!isShared) {
      const only = await open(0, entry);
      cache.finish(entry, [only.placement]);
      return [only];
    }
    // The sessions that compile each hold a copy of the weights. Only the stored context shares them.
    const placements: Placement[] = [];
    for (const index of graphs.keys()) {
      const { session, placement } = await open(index, entry);
      session.release();
      placements.push(placement);
    }
    if (cache.finish(entry, placements)) {
      return await reopen(entry, placements, false).catch((error: unknown) => {
        cache.stopSharing();
        throw error;
      });
    }
  } catch {
    // Not every provider that runs a graph can also store it.
    cache.discard(entry);
  }
  return isShared ? openApart() : openEach(1, open);
}

type Opening = Promise<OpenGraph[]>;

/** Opens one graph after another, and leaves none open if one fails. */
async function openEach(count: number, open: (index: number) => Promise<OpenGraph>): Opening {
  const opened: OpenGraph[] = [];
  try {
    while (opened.length < count) opened.push(await open(opened.length));
    return opened;
  } catch (error) {
    for (const { session } of opened) session.release();
    throw error;
  }
}

function digest(...contents: (string | Uint8Array)[]): string {
  const hash = contents.reduce((sum, content) => sum.update(content), createHash('sha256'));
  return hash.digest('hex').slice(0, 16);
}
