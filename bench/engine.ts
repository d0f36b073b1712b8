import { SMOLLM2_360M } from './random-checkpoint.ts';

export interface Trial {
  readonly prompt: readonly number[];
  readonly newTokens: number;
}

export interface Timing {
  readonly firstTokenMs: number;
  /** From the first token to the last. */
  readonly decodeMs: number;
  readonly tokens: readonly number[];
}

/** One side of the comparison, in one of its settings. It generates greedily, from an empty cache. */
export interface Engine {
  readonly name: string;
  readonly settings: string;
  generate(trial: Trial): Promise<Timing>;
  /** Of its process and all that this has started. */
  peakBytes(): number;
  close(): Promise<void>;
}

/** What every engine is given alike. Each holds one sequence. */
export interface Conditions {
  readonly threads: number;
  readonly context: number;
}

let trialsMade = 0;

/** Tokens from all over the vocabulary. No two prompts begin alike, so no cache can help. */
export function coldTrial(length: number, newTokens: number): Trial {
  const first = ++trialsMade;
  const tokenAt = (index: number): number => (first + index * 7919) % SMOLLM2_360M.vocab_size;
  return { prompt: Array.from({ length }, (_, index) => tokenAt(index)), newTokens };
}
