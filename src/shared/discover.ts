// The models that other programs keep on this PC.
import { z } from 'zod';
import type { ErrorBody } from './errors.ts';

export const STORE_NAMES = {
  ollama: 'Ollama',
  lmstudio: 'LM Studio',
  huggingface: "Hugging Face's cache",
} as const;
export type StoreId = keyof typeof STORE_NAMES;

const variable = z.string().optional();

/** The variables that say where those programs keep their models. `PWD` resolves relative paths. */
export const storeEnvironmentSchema = z.object({
  PWD: variable,
  HOME: variable,
  USERPROFILE: variable,
  LOCALAPPDATA: variable,
  OLLAMA_MODELS: variable,
  HF_HUB_CACHE: variable,
  HUGGINGFACE_HUB_CACHE: variable,
  HF_HOME: variable,
  XDG_CACHE_HOME: variable,
});
export type StoreEnvironment = z.infer<typeof storeEnvironmentSchema>;

export interface DiscoveredModel {
  /** What to give to `add`. */
  readonly source: string;
  readonly name: string;
  readonly store: StoreId;
  /** What it takes in that store. */
  readonly bytes: number;
  /** The name under which it has been added. */
  readonly added: string | null;
  /** Why `add` would refuse it. */
  readonly problem: ErrorBody | null;
  /** What it would lack, once added. */
  readonly notes: readonly string[];
}
