// Imports a language model as it was published for an NPU: onnxruntime-genai's `decoder-pipeline`, or one
// precompiled graph. Its graphs are stored as they are, in one block. docs/precompiled.md has the forms.
import type { ModelProto } from 'onnx-buf';
import {
  runsOn,
  type Pipeline,
  type PipelineFeed,
  type PipelinePart,
} from '../../../shared/decoder/pipeline.ts';
import type { KvTensor } from '../../../shared/decoder/state.ts';
import { StagecoachError } from '../../../shared/errors.ts';
import { at, greatest, least, sum, uniqueBy } from '../../../shared/lists.ts';
import { OPENVINO, PORTABLE_REMEDY, type CompiledFor } from '../../../shared/precompiled.ts';
import type { TensorInfo } from '../../../shared/tensor.ts';
import { Undrivable, type DecoderNames } from '../cut/decoder-ports.ts';
import {
  MANIFEST_VERSION,
  type Block,
  type Footprint,
  type LanguageManifest,
} from '../manifest.ts';
import { graphOf } from '../ports.ts';
import {
  deviceIn,
  isStateful,
  promptLimitIn,
  readGenaiConfig,
  refuseOwnRuntimes,
  type ConfiguredPart,
  type GenaiConfig,
} from './genai-config.ts';
import type { Job } from './job.ts';
import { readLanguageFacts, type LanguageFacts } from './language-facts.ts';
import { storeTokenizer } from './language-files.ts';
import { ingestGraph, storeBlock } from './onnx-graph.ts';

/** Intel's recipes compile their NPU's prompts for this many tokens. Its memory grows with that. */
const INTEL_PROMPT_TOKENS = 4096;

interface Part extends ConfiguredPart {
  readonly block: Block;
}

/** `ingested` has the graphs whose weights are stored already. */
export async function importPipeline(
  job: Job,
  file: string,
  ingested: ReadonlyMap<string, ModelProto> = new Map(),
): Promise<LanguageManifest> {
  const config = await readGenaiConfig(job.files, file);
  const facts = await readLanguageFacts(job.files, file);
  try {
    const [first] = config.parts;
    if (!first) throw new Undrivable('it lists no graphs');
    await refuseOwnRuntimes(job.files, first.filename);
    const missing = config.parts.find(({ filename }) => !job.files.has(filename));
    if (missing) await job.files.open(missing.filename);
    const tokenizer = await storeTokenizer(job, file);
    const blocks = new Map<string, Block>();
    let contextLimit = facts.contextLimit;
    // The layers come first, since they tell whether this PC has the device.
    const isEnd = (part: ConfiguredPart): number =>
      Number(part.run_on_prompt && part.run_on_token_gen);
    for (const { filename } of config.parts.toSorted((a, b) => isEnd(a) - isEnd(b))) {
      if (blocks.has(filename)) continue;
      const model =
        ingested.get(filename) ??
        (await ingestGraph({ ...job, device: deviceIn(config) }, filename));
      contextLimit &&= Math.min(contextLimit, rotaryRowsOf(model));
      blocks.set(filename, await storeBlock(job.blobs, model));
    }
    const parts = config.parts
      .filter((part) => part.run_on_prompt || part.run_on_token_gen)
      .flatMap((part) => {
        const block = blocks.get(part.filename);
        return block ? { ...part, block } : [];
      });
    return {
      ...describe(config, { ...facts, contextLimit }, parts),
      ...tokenizer,
      end_tokens: [...new Set([...facts.endTokens, ...tokenizer.end_tokens])],
    };
  } catch (error) {
    if (!(error instanceof Undrivable)) throw error;
    const message = `Stagecoach can't run the model that "${file}" describes: ${error.message}.`;
    throw new StagecoachError('architecture_unsupported', message, PORTABLE_REMEDY);
  }
}

/** Olive may keep only a model's rotary table for short texts, and leave the config's context as it was. */
function rotaryRowsOf(model: ModelProto): number {
  const { node, initializer } = graphOf(model);
  const attention = node.filter(({ opType }) => opType === 'GroupQueryAttention');
  const tables = new Set(attention.map(({ input }) => input[7]));
  const rows = initializer
    .filter(({ name }) => tables.has(name))
    .map(({ dims }) => Number(dims[0]));
  return least([Infinity, ...rows]);
}

function describe(
  config: GenaiConfig,
  facts: LanguageFacts,
  parts: readonly Part[],
): Omit<LanguageManifest, 'tokenizer' | 'tokenizer_config' | 'end_tokens'> {
  const { names, contextLimit, vocabularySize, hiddenSize } = facts;
  if (!contextLimit || !vocabularySize || !hiddenSize)
    throw new Undrivable('it lacks context_length, vocab_size or hidden_size');
  const inputs = parts.flatMap(({ block }) => block.inputs);
  const tokens = inputs.find(({ name }) => name === names.input_ids);
  if (!tokens?.dtype) throw new Undrivable(`no graph has the input "${names.input_ids}"`);
  const target = targetOf(config, parts);
  const { state, ...cache } = cacheOf(config, facts, parts, target);
  const feeds = feedsOf(names, inputs);
  const fed = [tokens.name, ...feeds.map(({ name }) => name), ...state.map(({ past }) => past)];
  const logits = parts.flatMap(outputsOf).find(({ name }) => name === names.logits);
  if (!logits) throw new Undrivable(`no graph has the output "${names.logits}"`);
  const described = parts.map((part) => ({
    runs: whenOf(part, part === parts.at(-1), fed, names),
    on_cpu: target ? !part.block.compiled_for : !readsAny(part, state),
    renames: Object.entries(part.output_names_forwarder),
    graph: part.block.graph,
  }));
  const wanted = cache.cache === 'provider' ? [] : state.map(({ present }) => present);
  for (const phase of ['prompt', 'token'] as const) {
    const running = parts.filter((_, index) => runsOn(at(described, index), phase));
    const frame = phase === 'prompt' ? cache.chunk_tokens : 1;
    checkChain(running, fed, [logits.name, ...wanted], phase);
    checkFrame(running, phase, frame, hiddenSize, tokens.name);
  }
  const promptLimit =
    cache.cache === 'provider' && target?.device === 'npu'
      ? (promptLimitIn(config) ?? INTEL_PROMPT_TOKENS)
      : Infinity;
  const logitCount = logits.shape?.at(-1);
  const block: Block = {
    ...joined(parts),
    ...{ inputs: [tokens], outputs: [logits], activations: [] },
    ...{ layers: config.num_hidden_layers, state, compiled_for: target },
    pipeline: { ...cache, feeds, parts: described },
  };
  return {
    kind: 'language',
    version: MANIFEST_VERSION,
    blocks: [block],
    notes: [
      'Its graphs run as they were published, so it is always one stage, on this PC.',
      ...facts.notes,
    ],
    token_input: { name: tokens.name, dtype: tokens.dtype },
    feeds: [],
    logits: logits.name,
    in_place: cache.cache !== 'copied',
    batches: false,
    takes_one_token: false,
    context_limit: Math.min(contextLimit, cache.length ?? Infinity, promptLimit),
    hidden_size: hiddenSize,
    vocabulary_size: typeof logitCount === 'number' ? logitCount : vocabularySize,
    sampling: facts.sampling,
  };
}

function targetOf(config: GenaiConfig, parts: readonly Part[]): CompiledFor | undefined {
  const targets = parts.flatMap(({ block }) => block.compiled_for ?? []);
  const [target, other] = uniqueBy(targets, ({ provider }) => provider);
  if (target && other)
    throw new Undrivable(`it is compiled for both ${target.provider} and ${other.provider}`);
  const device = target?.device ?? deviceIn(config);
  return target && { ...target, ...(device && { device }) };
}

function outputsOf({ block, output_names_forwarder: renames }: Part): TensorInfo[] {
  const names = new Map(Object.entries(renames));
  return block.outputs.map((output) => ({
    ...output,
    name: names.get(output.name) ?? output.name,
  }));
}

function readsAny({ block }: Part, state: readonly KvTensor[]): boolean {
  return block.inputs.some(({ name }) => state.some(({ past }) => past === name));
}

/** A last graph that makes logits of any number of rows, and of nothing else, is the head. */
function whenOf(
  part: Part,
  isLast: boolean,
  fed: readonly string[],
  names: DecoderNames,
): PipelinePart['runs'] {
  if (!part.run_on_token_gen) return 'prompt';
  if (!part.run_on_prompt) return 'token';
  const takesRows = part.block.inputs.every(
    ({ name, shape }) => !fed.includes(name) && shape?.length === 3 && typeof shape[1] !== 'number',
  );
  const givesLogits = outputsOf(part).every(({ name }) => name === names.logits);
  return isLast && takesRows && givesLogits ? 'head' : 'both';
}

function feedsOf(names: DecoderNames, inputs: readonly TensorInfo[]): PipelineFeed[] {
  const roles: [string, PipelineFeed['role']][] = [
    [names.attention_mask, 'mask'],
    [names.position_ids, 'positions'],
    [names.past_sequence_length ?? 'past_sequence_length', 'last_position'],
    [names.current_sequence_length ?? 'current_sequence_length', 'end'],
    [names.total_sequence_length ?? 'total_sequence_length', 'total'],
    ['beam_idx', 'beam'],
  ];
  return roles.flatMap(([name, role]) => {
    const { dtype, shape } = inputs.find((input) => input.name === name) ?? {};
    if (shape && shape.length > 2)
      throw new Undrivable(`its input "${name}" has ${shape.length} dimensions`);
    return dtype ? { name, role, dtype, rank: shape?.length ?? 1 } : [];
  });
}

/** The keys and values, and how the graphs want them. */
function cacheOf(
  config: GenaiConfig,
  { names, heads, headSize, contextLimit }: LanguageFacts,
  parts: readonly Part[],
  target: CompiledFor | undefined,
): Omit<Pipeline, 'parts' | 'feeds'> & { state: KvTensor[] } {
  const window = config.sliding_window?.slide_inputs ? config.sliding_window : undefined;
  const common = { chunk_tokens: window?.window_size, pads_front: false, pad_value: 0 };
  const ports = Array.from({ length: config.num_hidden_layers }, (_, layer) =>
    (['key', 'value'] as const).map((role) => {
      const named = (side: string, usual: string): string =>
        (names[`${side}_${role}_names`] ?? `${usual}.%d.${role}`).replace('%d', String(layer));
      return { past: named('past', 'past_key_values'), present: named('present', 'present') };
    }),
  ).flat();
  // A single token's graph comes last, and so is the one whose shapes count.
  const inputs = new Map(
    parts
      .toSorted((a, b) => Number(a.run_on_token_gen) - Number(b.run_on_token_gen))
      .flatMap(({ block }) => block.inputs.map((input) => [input.name, input] as const)),
  );
  const keys = inputs.get(at(ports, 0).past);
  if (!keys && target?.provider === OPENVINO && isStateful(config) && heads && headSize) {
    // No graph has these. They are declared for the ledger.
    const sizes = { kind: 'kv', dtype: 'float16', heads, size: headSize } as const;
    const state = ports.map((port) => ({ ...port, ...sizes }));
    return { ...common, chunk_tokens: undefined, cache: 'provider', state };
  }
  const slides = window?.slide_key_value_cache === true;
  const state = ports.map(({ past, present }, index): KvTensor => {
    const { dtype, shape } = inputs.get(past) ?? {};
    if (!dtype) throw new Undrivable(`no graph has the input "${past}"`);
    if (slides && dtype !== 'uint8')
      throw new Undrivable(`its cache slides, but "${past}" is ${dtype}, not uint8`);
    const axes = slides ? [0, index % 2 === 0 ? 2 : 3] : [1, 3];
    const [ownHeads = heads, size = headSize] = axes.map((axis) => sizeOn(shape, axis));
    if (shape?.length !== 4 || !ownHeads || !size)
      throw new Undrivable(`"${past}" does not have four axes, with known heads and sizes`);
    return { kind: 'kv', past, present, dtype, heads: ownHeads, size };
  });
  const held = sizeOn(keys?.shape, slides ? 3 : 2);
  if (slides) {
    const length = held === undefined ? contextLimit : held + 1;
    const padding = { pads_front: window.alignment === 'right', pad_value: window.pad_value };
    return { ...common, ...padding, cache: 'sliding', length, state };
  }
  const isInPlace = config.sharesBuffer || held !== undefined;
  return { ...common, cache: isInPlace ? 'in_place' : 'copied', length: held, state };
}

function sizeOn(shape: TensorInfo['shape'] | undefined, axis: number): number | undefined {
  const size = shape?.[axis];
  return typeof size === 'number' && size > 0 ? size : undefined;
}

const PHASES = { prompt: 'a prompt', token: 'a single token' };

/** Throws unless each graph finds its inputs, and the graphs together make what is `wanted`. */
function checkChain(
  parts: readonly Part[],
  fed: readonly string[],
  wanted: readonly string[],
  phase: keyof typeof PHASES,
): void {
  const known = new Set(fed);
  for (const part of parts) {
    const lacking = part.block.inputs.find(({ name, optional }) => !optional && !known.has(name));
    if (lacking) {
      const input = `the input "${lacking.name}" of ${part.filename}`;
      throw new Undrivable(`for ${PHASES[phase]}, nothing supplies ${input}`);
    }
    for (const { name } of outputsOf(part)) known.add(name);
  }
  const missing = wanted.find((name) => !known.has(name));
  if (missing !== undefined)
    throw new Undrivable(`for ${PHASES[phase]}, no graph has the output "${missing}"`);
}

/** Throws if a graph takes its tokens, or their hidden states, in another number than the config says. */
function checkFrame(
  parts: readonly Part[],
  phase: keyof typeof PHASES,
  frame: number | undefined,
  hiddenSize: number,
  tokenInput: string,
): void {
  for (const { filename, block } of parts) {
    const rows = block.inputs.find(
      ({ name, shape }) => name === tokenInput || (shape?.length === 3 && shape[2] === hiddenSize),
    );
    const taken = sizeOn(rows?.shape, 1);
    if (taken === undefined || taken === frame) continue;
    const gets = frame === undefined ? 'no sliding_window says so' : `would get ${frame}`;
    throw new Undrivable(`for ${PHASES[phase]}, ${filename} takes ${taken} tokens, but ${gets}`);
  }
}

/** The files and the memory of all graphs. Each has its own session, and so its own copies of weights. */
function joined(
  parts: readonly Part[],
): Pick<Block, 'graph' | 'weights' | 'read_bytes' | 'footprint'> {
  const blocks = parts.map(({ block }) => block);
  const { graph } = at(blocks, 0);
  const files = blocks.flatMap((block) => [block.graph, ...block.weights]);
  const weights = uniqueBy(files, ({ hash }) => hash).filter(({ hash }) => hash !== graph.hash);
  const isMapped = new Set(
    blocks.flatMap((block) =>
      block.footprint?.mapped.map((index) => at(block.weights, index).hash),
    ),
  );
  const each = (key: Exclude<keyof Footprint, 'mapped' | 'for_kernels'>): number[] =>
    blocks.map(({ footprint }) => footprint?.[key] ?? 0);
  // Compiled code holds its weights, and each token reads all of them.
  const readBytes = ({ block }: Part): number =>
    block.compiled_for ? sum(block.weights.map(({ bytes }) => bytes)) : block.read_bytes;
  return {
    graph,
    weights,
    read_bytes: sum(parts.filter((part) => part.run_on_token_gen).map(readBytes)),
    footprint: {
      nodes: sum(each('nodes')),
      packed_bytes: sum(each('packed_bytes')) + sum(blocks.slice(1).map((one) => one.graph.bytes)),
      mapped: weights.flatMap(({ hash }, index) => (isMapped.has(hash) ? index : [])),
      loading_bytes: greatest(each('loading_bytes')),
      unpacking_bytes: greatest(each('unpacking_bytes')),
      tensor_bytes: greatest(each('tensor_bytes')),
    },
  };
}
