import { createHash } from 'node:crypto';
import fs from 'node:fs';
import path from 'node:path';
import type { DeviceInfo } from '../shared/devices.ts';
import { placementSchema, type Placement } from './placement.ts';

const GRAPH = 'graph.onnx';
/** Written last, so it marks an entry as whole. A compiled graph no longer shows its nodes. */
const PLACEMENT = 'placement.json';

function digest(content: string | Uint8Array): string {
  return createHash('sha256').update(content).digest('hex').slice(0, 16);
}

/** What a plugin made of one graph: `FOLDER/GRAPH/MAKER-RANDOM/`, where the maker is plugin, driver and device. */
export class CompiledGraph {
  private readonly folder: string;
  private readonly maker: string;

  constructor(
    folder: string,
    graph: Uint8Array,
    { id, driver, plugin }: DeviceInfo,
    otherConditions: unknown,
  ) {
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
        return {
          file: path.join(this.folder, entry, GRAPH),
          placement: placementSchema.parse(JSON.parse(text)),
        };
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
      // Windows refuses while another worker has it open. Without its mark it is not used again.
    }
  }
}
