import type { Child } from '../child.ts';
import type { Engine, Timing } from '../engine.ts';
import { peakBytesOfTree } from '../process-tree.ts';

/** An engine in a process of its own, which times itself: no transport counts against it. */
export function peerEngine(name: string, settings: string, child: Child): Engine {
  return {
    name,
    settings,
    async generate(trial) {
      const timing = (await child.ask(trial)) as Timing;
      if (timing.laterTokens !== trial.prompts.length * (trial.newTokens - 1))
        throw new Error(`${name} did not make ${trial.newTokens} tokens`);
      return timing;
    },
    peakBytes: () => peakBytesOfTree(child.pid),
    close: () => child.close(),
  };
}
