import { z } from 'zod';
import { parseOrThrow } from '../../../shared/errors.ts';
import { Graph } from '../layers/graph.ts';
import type { Ports } from '../layers/stateless.ts';
import * as registry from './stateless-registry.ts';
import type { StatelessFamily } from './stateless.ts';
import { unsupported } from './unsupported.ts';

const FAMILIES: StatelessFamily[] = Object.values(registry);
export const STATELESS_TYPES = FAMILIES.flatMap(({ modelTypes }) => modelTypes);

/** One model of a family without state. */
export interface StatelessArchitecture {
  identify(stored: string): string | undefined;
  describe(graph: Graph): Ports;
}

/**
 * Reads a checkpoint's config.json, and refuses by name any setting that would change the maths.
 * Undefined if it is of none of these families.
 */
export function statelessArchitectureOf(json: unknown): StatelessArchitecture | undefined {
  const given = z.looseObject({}).safeParse(json).data ?? {};
  // timm's own configs have no type.
  const type = given.model_type ?? (given.pretrained_cfg ? 'timm_wrapper' : undefined);
  const family = FAMILIES.find(({ modelTypes }) => modelTypes.some((one) => one === type));
  if (!family) return undefined;
  const classes = Object.keys(z.looseObject({}).safeParse(given.auto_map).data ?? {});
  if (classes.some((name) => name.startsWith('AutoModel')))
    throw unsupported('auto_map', given.auto_map, 'no model that brings code of its own');
  if (given.quantization_config)
    throw unsupported('quantization_config', given.quantization_config, 'only from plain floats');
  const config = parseOrThrow(family.schema, json, {
    code: 'config_unreadable',
    subject: 'config.json',
    remedy: 'Use the file that was published with the weights.',
  });
  family.describe(new Graph('none', []), config);
  return {
    identify: (stored) => family.identify(stored, config),
    describe: (graph) => family.describe(graph, config),
  };
}
