import { createHash } from 'node:crypto';
import fs from 'node:fs';
import path from 'node:path';
import type { DeviceInfo } from '../shared/devices.ts';
import { ignore } from '../shared/waiting.ts';
import { placementOf, placementSchema, type Placement } from './placement.ts';
import type { Runtime } from './runtime/library.ts';
import { openSession, type SessionSettings } from './runtime/open-session.ts';
import type { Session } from './runtime/session.ts';

const GRAPH = 'graph.onnx';
/** Written last, so it marks an entry as whole. A compiled graph no longer shows its nodes. */
const PLACEMENT = 'placement.json';

/** What a plugin made of one graph: `FOLDER/GRAPH/MAKER-RANDOM/`, where the maker is plugin, driver and device. */
class CompiledGraph {
  private readonly folder: string;
  private readonly maker: string;

  constructor(folder: string, graph: Uint8Array, device: DeviceInfo, otherConditions: unknown) {
    const { id, driver, plugin } = device;
    const library = plugin && fs.statSync(plugin.path);
    // A graph names its weights by their hashes, so this covers them too.
    this.folder = path.join(folder, digest(graph));
    this.maker = digest(
      JSON.stringify([id, driver, plugin, library?.size, library?.mtimeMs, otherConditions]),
    );
    fs.mkdirSync(this.folder, { recursive: true });
  }

  find(): { file: string; placement: Placement } | undefined {
    for (const entry of fs.readdirSync(this.folder).filter((name) => name.startsWith(this.maker))) {
      try {
        const text = fs.readFileSync(path.join(this.folder, entry, PLACEMENT), 'utf8');
        const placement = placementSchema.parse(JSON.parse(text));
        return { file: path.join(this.folder, entry, GRAPH), placement };
      } catch {
        // It is being written, or its writer died.
      }
    }
    return undefined;
  }

  /** A new place to compile to. Another worker may be compiling the same graph. */
  begin(): string {
    for (const entry of fs.readdirSync(this.folder)) {
      if (!entry.startsWith(this.maker)) this.discard(path.join(this.folder, entry, GRAPH));
    }
    return path.join(fs.mkdtempSync(path.join(this.folder, `${this.maker}-`)), GRAPH);
  }

  finish(file: string, placement: Placement): void {
    // A provider that compiles nothing writes nothing.
    if (!fs.existsSync(file)) this.discard(file);
    else fs.writeFileSync(path.join(path.dirname(file), PLACEMENT), JSON.stringify(placement));
  }

  discard(file: string): void {
    try {
      fs.rmSync(path.join(path.dirname(file), PLACEMENT), { force: true });
      fs.rmSync(path.dirname(file), { recursive: true, force: true });
    } catch {
      // Windows refuses while another worker has it open. Without its placement file it is not used again.
    }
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
  given: string | Uint8Array,
  settings: SessionSettings,
): Promise<OpenGraph> {
  const { request } = settings;
  const { info } = settings.device;
  // Imported only here, so that a worker on the CPU never loads ONNX's large schema.
  const traced =
    info.ep === 'cpu' ? undefined : (await import('./node-weights.ts')).traceWeights(given);
  const graph = traced?.graph ?? given;
  const open = async (compileTo?: string): Promise<OpenGraph> => {
    const session = await openSession(runtime, graph, { ...settings, compileTo });
    // A precompiled part hides its weights, so the visible ones would give a wrong fraction.
    const weights = traced?.isPrecompiled ? undefined : traced?.weights;
    return { session, placement: placementOf(session, info.provider, weights), fromCache: false };
  };
  if (!request.compiled_dir || !info.plugin || typeof graph === 'string' || traced?.isPrecompiled)
    return open();

  const conditions = [runtime.version, request.provider_options];
  const cache = new CompiledGraph(request.compiled_dir, graph, info, conditions);
  const kept = cache.find();
  if (kept) {
    const fromFile = { ...settings, request: { ...request, weights_dir: null } };
    // A driver can change without saying so, and then refuses what the old one compiled.
    const session = await openSession(runtime, kept.file, fromFile).catch(ignore);
    if (session) return { session, placement: kept.placement, fromCache: true };
    cache.discard(kept.file);
  }
  const file = cache.begin();
  try {
    const opened = await open(file);
    cache.finish(file, opened.placement);
    return opened;
  } catch {
    // Not every provider that runs a graph can also store it.
    cache.discard(file);
    return open();
  }
}

function digest(content: string | Uint8Array): string {
  return createHash('sha256').update(content).digest('hex').slice(0, 16);
}
