import { z } from 'zod';
import type { Quantization } from '../../../shared/bridge.ts';
import { parseOrThrow, StagecoachError } from '../../../shared/errors.ts';
import { sum } from '../../../shared/lists.ts';
import { elementCount } from '../../../shared/tensor.ts';
import { tensorsRead } from '../layers/decoder.ts';
import { Graph, type Value } from '../layers/graph.ts';
import { allowOnly, unsupported, type Family } from './family.ts';
import * as registry from './registry.ts';

const FAMILIES: Family[] = Object.values(registry);
/** Old checkpoints store the rotary frequencies, which follow from the config. */
const DERIVED = /\.inv_freq$/;

/** One model of a family: all that the rest of Stagecoach learns from its config.json. */
export interface Architecture {
  readonly contextLimit: number;
  readonly hiddenSize: number;
  /** The shapes of the tensors that its checkpoint has, by their names in the graph. */
  readonly shapes: ReadonlyMap<string, readonly number[]>;
  readonly defaultQuantization: Quantization;
  /** Returns the logits, and with them their graph. */
  describe(quantization: Quantization, found?: Graph['found']): Value;
  /** The graph's name for a tensor of the files. If text doesn't need it, `unneeded` says what it is. */
  identify(stored: string): { name: string; isSkipped: boolean; unneeded?: string };
}

/** Reads a checkpoint's config.json, and refuses by name any setting that would change the maths. */
export function architectureOf(json: unknown): Architecture {
  const given = z.looseObject({}).safeParse(json).data ?? {};
  const family = FAMILIES.find(({ modelTypes }) =>
    modelTypes.some((type) => type === given.model_type),
  );
  if (!family) {
    const known = FAMILIES.flatMap(({ modelTypes }) => modelTypes);
    throw unsupported('model_type', given.model_type, known.join(', '));
  }
  const config = parseOrThrow(family.schema, json, {
    code: 'config_unreadable',
    subject: 'config.json',
    remedy: 'Use the file that was published with the weights.',
  });
  if (given.quantization_config) {
    throw new StagecoachError(
      'weight_format_unsupported',
      'config.json has a "quantization_config": the weights are quantised for another engine.',
      'Add the original checkpoint; Stagecoach quantises it itself.',
    );
  }
  allowOnly('hidden_act', config.hidden_act, ...(family.activations ?? ['silu', 'swish']));
  allowOnly('is_causal', config.is_causal, true);

  const describe: Architecture['describe'] = (quantization, found) =>
    family.describe(new Graph(quantization, family.balanced, found), config);
  const { graph } = describe('none');
  const read = tensorsRead(graph);
  const tensors = [...graph.tensors].filter(([name]) => read.has(name));
  const inLayers = tensors.filter(([, { precision }]) => precision !== 'table');
  return {
    contextLimit: config.max_position_embeddings,
    hiddenSize: config.hidden_size,
    shapes: new Map(tensors.map(([name, { shape }]) => [name, shape])),
    // Up to 1.7B weights, the largest model measured, int4 diverges from float32 some twenty times as
    // much as int8. So int4 is left for models whose int8 layers would take well over 2 GB.
    defaultQuantization:
      sum(inLayers.map(([, { shape }]) => elementCount(shape))) < 2e9 ? 'int8' : 'int4',
    describe,
    identify(stored) {
      const name = stored.replace(family.prefix ?? /^model\./, '');
      const [unneeded] =
        Object.entries(family.unneeded ?? {}).find(([, names]) => names.test(name)) ?? [];
      return { name, isSkipped: unneeded !== undefined || DERIVED.test(name), unneeded };
    },
  };
}
