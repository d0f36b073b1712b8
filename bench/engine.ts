import { at } from '../src/shared/lists.ts';
import { SMOLLM2_360M } from './random-checkpoint.ts';

/** Requests that are made at once. */
export interface Trial {
  readonly prompts: readonly (readonly number[])[];
  readonly newTokens: number;
  /** How many tokens of each prompt the last trial has left in the cache. A cold trial has none. */
  readonly cachedTokens: number;
}

/** Both times count from the requests. */
export interface Timing {
  readonly firstTokenMs: number;
  readonly lastTokenMs: number;
  /** The tokens that came after the first. */
  readonly laterTokens: number;
}

/** One side of a comparison, in one of its settings. It generates greedily. */
export interface Contestant {
  readonly name: string;
  readonly settings: string;
  /** Then it gets only cold trials. */
  readonly forgetsPrompts?: boolean;
  generate(trial: Trial): Promise<Timing>;
  /** The processor time so far of a process that may work between its trials. */
  cpuSeconds?(): number;
}

/** A contestant that stays loaded. */
export interface Engine extends Contestant {
  /** Of its process and all that this has started. */
  peakBytes(): number;
  close(): Promise<void>;
}

/** What every engine is given alike. */
export interface Conditions {
  readonly threads: number;
  readonly sequences: number;
  /** Of each sequence. */
  readonly context: number;
  readonly isHeldToAvx2: boolean;
}

/** More than one, so that every engine reads them as a prompt. */
const CHANGED_TOKENS = 4;

let promptsMade = 0;

/** Tokens from all over the vocabulary. No two prompts begin alike. */
export function newPrompt(length: number): number[] {
  const first = ++promptsMade;
  return Array.from({ length }, (_, index) => (first + index * 7919) % SMOLLM2_360M.vocab_size);
}

export function coldTrial(length: number, newTokens: number, sequences = 1): Trial {
  const prompts = Array.from({ length: sequences }, () => newPrompt(length));
  return { prompts, newTokens, cachedTokens: 0 };
}

/** The same prompts with other endings, which measures decode again without another prefill. */
export function warmTrial({ prompts, newTokens }: Trial): Trial {
  const changed = prompts.map((prompt) => [
    ...prompt.slice(0, -CHANGED_TOKENS),
    ...newPrompt(CHANGED_TOKENS),
  ]);
  return { prompts: changed, newTokens, cachedTokens: at(prompts, 0).length - CHANGED_TOKENS };
}
