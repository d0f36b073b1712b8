import type { Child } from '../child.ts';
import type { Engine, Timing, Trial } from '../engine.ts';
import { peakBytesOfTree } from '../process-tree.ts';

/** Asks for the logits after each of `tokens`, as rows of float32 in `file`. */
export interface LogitsRequest {
  readonly tokens: readonly number[];
  readonly file: string;
}

export type PeerRequest = Trial | LogitsRequest;

/** An engine in a process of its own, which times itself: no transport counts against it. */
export function peerEngine(name: string, settings: string, child: Child): Engine {
  return {
    name,
    settings,
    generate: async (trial) => (await child.ask(trial)) as Timing,
    peakBytes: () => peakBytesOfTree(child.pid),
    close: () => child.close(),
  };
}

export async function writeLogits(child: Child, requests: readonly LogitsRequest[]): Promise<void> {
  try {
    for (const request of requests) await child.ask(request);
  } finally {
    await child.close();
  }
}
