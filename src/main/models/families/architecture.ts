import { z } from 'zod';
import type { Quantization } from '../../../shared/bridge.ts';
import { parseOrThrow } from '../../../shared/errors.ts';
import { sum } from '../../../shared/lists.ts';
import { elementCount } from '../../../shared/tensor.ts';
import { tensorsRead } from '../layers/decoder.ts';
import { Graph, type Value } from '../layers/graph.ts';
import { allowOnly, unsupported, type Config, type Family } from './family.ts';
import { publishedFormatOf, type PublishedFormat } from './quantization-config.ts';
import * as registry from './registry.ts';
import { contextLimitOf } from './rope.ts';
import { STATELESS_TYPES } from './stateless-architecture.ts';
import { WHISPER } from './whisper.ts';

const FAMILIES: Family[] = Object.values(registry);
/** Old checkpoints store the rotary frequencies, which follow from the config. */
const DERIVED = /\.inv_freq$/;
/** transformers keeps stacks of experts as tensors of their own, with no ".weight" or ".bias". */
const STACK = /(?<=\.experts\.\w+_proj)(_bias)?$/;
const FUSED = { gate_up_proj: ['gate_proj', 'up_proj'] };

/** One model of a family: all that the rest of Stagecoach learns from its config.json. */
export interface Architecture {
  readonly family: Family;
  readonly config: Config;
  readonly contextLimit: number;
  readonly hiddenSize: number;
  /** The shapes of the tensors that its checkpoint has, by their names in the graph. */
  readonly shapes: ReadonlyMap<string, readonly number[]>;
  readonly defaultQuantization: Quantization;
  readonly publishedFormat: PublishedFormat | undefined;
  /** The tensors that are published in MXFP4, and keep those values. */
  readonly keptTensors: ReadonlySet<string>;
  /** See `Family`. */
  readonly interleavesExperts: boolean;
  /** Returns the logits, and with them their graph. */
  describe(quantization: Quantization, found?: Graph['found']): Value;
  /** The graph's name for a tensor of the files. If text doesn't need it, `unneeded` says what it is. */
  identify(stored: string): { name: string; isSkipped: boolean; unneeded?: string };
  /** The graph's tensors whose rows follow each other in a fused one. Undefined for any other name. */
  partsOf(name: string): { name: string; rows: number }[] | undefined;
}

/** Reads a checkpoint's config.json, and refuses by name any setting that would change the maths. */
export function architectureOf(json: unknown): Architecture {
  const given = z.looseObject({}).safeParse(json).data ?? {};
  const family = FAMILIES.find(({ modelTypes }) =>
    modelTypes.some((type) => type === given.model_type),
  );
  if (!family) {
    const known = [
      ...FAMILIES.flatMap(({ modelTypes }) => modelTypes),
      ...STATELESS_TYPES,
      WHISPER,
    ];
    throw unsupported('model_type', given.model_type, known.join(', '));
  }
  const stated = parseOrThrow(family.schema, json, {
    code: 'config_unreadable',
    subject: 'config.json',
    remedy: 'Use the file that was published with the weights.',
  });
  const config = { ...stated, max_position_embeddings: contextLimitOf(stated) };
  const publishedFormat = publishedFormatOf(given);
  allowOnly('hidden_act', config.hidden_act, ...(family.activations ?? ['silu', 'swish']));
  allowOnly('is_causal', config.is_causal, true);

  const describe: Architecture['describe'] = (quantization, found) =>
    family.describe(new Graph(quantization, family.balanced, found), config);
  const { graph } = describe('none');
  const read = tensorsRead(graph);
  const tensors = [...graph.tensors].filter(([name]) => read.has(name));
  const isKept = (name: string): boolean =>
    publishedFormat?.kind === 'mxfp4' && /\.experts\.\w+\.weight$/.test(name);
  const inLayers = tensors.filter(
    ([name, { precision }]) => precision !== 'table' && !isKept(name),
  );
  const shapes = new Map(tensors.map(([name, { shape }]) => [name, shape]));
  const renamed = Object.entries(family.renamed?.(config) ?? {});
  const fused = Object.entries({ ...family.fused, ...FUSED });
  return {
    ...{ family, config },
    contextLimit: config.max_position_embeddings,
    hiddenSize: config.hidden_size,
    shapes,
    // Up to 1.7B weights, the largest model measured, int4 diverges from float32 some twenty times as
    // much as int8. So int4 is left for models whose int8 layers would take well over 2 GB.
    defaultQuantization:
      sum(inLayers.map(([, { shape }]) => elementCount(shape))) < 2e9 ? 'int8' : 'int4',
    publishedFormat,
    keptTensors: new Set([...shapes.keys()].filter(isKept)),
    interleavesExperts: family.interleavesExperts ?? false,
    describe,
    partsOf(name) {
      const [whole, parts] = fused.find(([one]) => name.includes(`.${one}.`)) ?? [];
      const names = parts?.map((part) => name.replace(`.${whole ?? ''}.`, `.${part}.`)) ?? [];
      if (!names.some((part) => shapes.has(part))) return undefined;
      const fromEnd = name.endsWith('.bias') ? -1 : -2;
      return names.map((part) => ({ name: part, rows: shapes.get(part)?.at(fromEnd) ?? 0 }));
    },
    identify(stored) {
      const own = stored.replace(family.prefix ?? /^model\./, '');
      const [from = '', to = ''] = renamed.find(([one]) => own.includes(`.${one}.`)) ?? [];
      const name = own.replace(from, to).replace(STACK, (bias) => (bias ? '.bias' : '.weight'));
      const [unneeded] =
        Object.entries(family.unneeded ?? {}).find(([, names]) => names.test(name)) ?? [];
      return { name, isSkipped: unneeded !== undefined || DERIVED.test(name), unneeded };
    },
  };
}
