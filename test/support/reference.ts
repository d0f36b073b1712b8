import fs from 'node:fs';
import path from 'node:path';
import { ROOT } from './folders.ts';

/** The lists are of each token after the first, of the prompt and then of the answer. */
export interface Logprobs {
  prompt_ids: number[];
  output_ids: number[];
  logprobs: number[];
  top_logprobs: number[][];
  logprobs_of_token_7: number[];
  hidden_state: number[];
}

type Answers = Record<string, { prompt_ids: number[]; output_ids: number[] }[]>;

interface Reference {
  logits: {
    tiny: Logprobs;
    real: Logprobs;
    samplers: {
      logits: number[];
      seen: number[];
      cases: { settings: object; probabilities: number[] }[];
    };
  };
  embeddings: { text: string; vector: number[] }[];
  /** By the names in `VARIANTS`, `HYBRIDS` and `WINDOWED` of tiny-checkpoint.ts. */
  tiny: Answers;
  hybrids: Answers;
  windowed: Answers;
  real: {
    messages: { role: 'user'; content: string }[];
    prompt_tokens: number;
    output_ids: number[];
    text: string;
  }[];
}

/** Hugging Face transformers' answers, from scripts/record-reference.py. */
export const REFERENCE: Reference = JSON.parse(
  fs.readFileSync(path.join(ROOT, 'test/fixtures/reference.json'), 'utf8'),
);
export const [SHORT, MEDIUM, LONG] = REFERENCE.tiny.llama;
