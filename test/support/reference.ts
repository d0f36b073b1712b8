import fs from 'node:fs';
import path from 'node:path';
import { ROOT } from './folders.ts';

interface Reference {
  embeddings: { text: string; vector: number[] }[];
  tiny: Record<string, { prompt_ids: number[]; output_ids: number[] }[]>;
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
