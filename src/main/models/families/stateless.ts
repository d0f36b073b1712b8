// What a family without state is. It yields a plain graph with the ports that an ONNX export of the
// model would have, so a task doesn't know where a graph came from.
import type { z } from 'zod';
import { ACTIVATIONS, type Activation } from '../layers/encoder.ts';
import type { Graph } from '../layers/graph.ts';
import type { Ports } from '../layers/stateless.ts';
import { unsupported } from './unsupported.ts';

export interface StatelessFamily<Config = unknown> {
  /** The values of `model_type` in config.json that mean this family. */
  readonly modelTypes: readonly string[];
  readonly schema: z.ZodType<Config>;
  /** The graph's name for a tensor of the files. Undefined if this config's graph doesn't need it. */
  identify(stored: string, config: Config): string | undefined;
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
