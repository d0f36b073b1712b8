// What a family without state is. It yields a plain graph with the ports that an ONNX export of the
// model would have, so a task doesn't know where a graph came from.
import { z } from 'zod';
import { ACTIVATIONS, type Activation } from '../layers/encoder.ts';
import type { Graph, Value } from '../layers/graph.ts';
import { linear } from '../layers/linear.ts';
import type { Ports } from '../layers/stateless.ts';
import { unsupported } from './unsupported.ts';

export interface StatelessFamily<Config = unknown> {
  /** The values of `model_type` in config.json that mean this family. */
  readonly modelTypes: readonly string[];
  readonly schema: z.ZodType<Config>;
  /** The graph's name for a tensor of the files. Undefined if this config's graph doesn't need it. */
  identify(stored: string, config: NoInfer<Config>): string | undefined;
  /** Refuses, by its name, any setting that would change the maths. */
  describe(graph: Graph, config: Config): Ports;
}

/** Only lets the compiler derive the config's type from the schema. */
export const statelessFamily = <Config>(family: StatelessFamily<Config>): StatelessFamily<Config> =>
  family;

/** The activation that a setting of config.json names. */
export function activationOf(setting: string, name: string): Activation {
  const [, activation] = Object.entries(ACTIVATIONS).find(([known]) => known === name) ?? [];
  if (activation) return activation;
  throw unsupported(setting, name, `only ${Object.keys(ACTIVATIONS).join(', ')}`);
}

/** Refuses a count of heads among which the width can't be shared. */
export function checkHeads(heads: number, width: number, setting = 'num_attention_heads'): void {
  if (width % heads !== 0)
    throw unsupported(setting, heads, `only divisors of the width, ${width}`);
}

/** A family extends this with its own settings. */
export const headSchema = z.object({
  architectures: z.array(z.string()).nullish(),
  id2label: z.record(z.string(), z.unknown()).nullish(),
  num_labels: z.int().positive().nullish(),
});
export type HeadConfig = z.infer<typeof headSchema>;

/** `heads` is keyed by how transformers' classes end. A config that names no class gets that of `Model`. */
export function headOf<const Head>(
  { architectures }: HeadConfig,
  heads: { readonly Model: Head } & Readonly<Record<string, Head>>,
): Head {
  const [name = 'Model'] = architectures ?? [];
  // A class such as BertLMHeadModel is no bare model.
  const ending = /For[A-Z]\w*$|(LMHead)?Model$/.exec(name)?.[0] ?? '';
  const head = heads[ending];
  if (head !== undefined) return head;
  const known = Object.keys(heads).map((one) => `…${one}`);
  throw unsupported('architectures', architectures, `of this family only ${known.join(', ')}`);
}

export function labelCountOf({ id2label, num_labels }: HeadConfig): number {
  return id2label ? Object.keys(id2label).length : (num_labels ?? 2);
}

/** A projection of a head. It is small and decides the result, so it always stays float32. */
export function dense(x: Value, name: string, width: number): Value {
  return linear(x, name, width, { bias: true, precision: 'exact' });
}
