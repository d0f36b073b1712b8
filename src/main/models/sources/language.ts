import path from 'node:path';
import type { ModelProto } from 'onnx-buf';
import { isKv } from '../../../shared/decoder/state.ts';
import { StagecoachError } from '../../../shared/errors.ts';
import { isPrecompiled } from '../../../shared/onnx/walk.ts';
import { decoderPorts, Undrivable, type DecoderPorts } from '../cut/decoder-ports.ts';
import { cutDecoder } from '../cut/decoder.ts';
import { joinEmbedding, unmergeDecoder, withTextPositions } from '../cut/text-decoder.ts';
import {
  encodeManifest,
  MANIFEST_VERSION,
  type Block,
  type Encoder,
  type LanguageManifest,
} from '../manifest.ts';
import { portsOfGraph } from '../ports.ts';
import { GENAI_CONFIG, readGenaiConfig } from './genai-config.ts';
import type { Job } from './job.ts';
import { readLanguageFacts, type LanguageFacts } from './language-facts.ts';
import { storeTokenizer } from './language-files.ts';
import { besideFile } from './model-files.ts';
import { ingestGraph, storeBlock } from './onnx-graph.ts';
import { importPipeline } from './pipeline.ts';
import { importPlainGraph } from './plain-graph.ts';
import { embeddingGraphOf } from './variants.ts';

/** For a decoder that comes without a config. */
const ASSUMED_CONTEXT_LIMIT = 2048;

/** Imports a decoder as a language model. If a graph only looks like a decoder, a note says why it is none. */
export async function importIfDecoder(
  job: Job,
  original: ModelProto,
  file: string,
): Promise<LanguageManifest | { kind?: undefined; notes: string[] }> {
  const { inputs, outputs } = portsOfGraph(original);
  const hasPast = inputs.some(({ name }) => name.includes('past'));
  const plain = (reason: string): { notes: string[] } => ({
    notes: [`It looks like a decoder, but runs only as a plain graph: ${reason}.`],
  });
  const config = job.files.near(file, GENAI_CONFIG);
  if (!hasPast && config === undefined) {
    const predictsTokens =
      path.posix.basename(file).startsWith('decoder') &&
      outputs.some(({ name }) => name === 'logits');
    return predictsTokens ? plain('it takes no past, so it has no cache to keep') : { notes: [] };
  }
  if (isPrecompiled(original)) {
    const parts = config === undefined ? [] : (await readGenaiConfig(job.files, config)).parts;
    return config !== undefined && parts.some(({ filename }) => filename === file)
      ? importPipeline(job, config, new Map([[file, original]]))
      : plain(`it is precompiled, and no ${GENAI_CONFIG} says how to run it`);
  }
  try {
    const facts = await readLanguageFacts(job.files, file);
    const { model: unmerged, takesOneToken } = unmergeDecoder(original);
    const takesEmbeddings =
      hasPast && inputs.some(({ name }) => name === facts.names.inputs_embeds);
    const whole = takesEmbeddings ? await withEmbeddingGraph(job, unmerged, file, facts) : unmerged;
    const model = withTextPositions(whole, facts.names.position_ids);
    const ports = decoderPorts(model, facts.names, facts);
    if (!ports)
      return hasPast
        ? plain('its past tensors have names that Stagecoach does not know')
        : { notes: [] };
    if (job.files.near(file, 'tokenizer.json') === undefined) {
      throw new Undrivable('no tokenizer.json lies beside it or one folder up');
    }
    const inSteps = { ...ports, takesOneToken: takesOneToken || ports.takesOneToken };
    return await importDecoder(job, model, file, inSteps, facts);
  } catch (error) {
    if (!(error instanceof Undrivable)) throw error;
    return plain(error.message);
  }
}

/** Stores a graph as the `encoder` of a language model's manifest. */
export async function storeEncoder(job: Job, model: ModelProto): Promise<Encoder> {
  const manifest = { ...(await importPlainGraph(job, model)), is_encoder: true as const };
  return { file: await job.blobs.write([encodeManifest(manifest)]), manifest };
}

async function withEmbeddingGraph(
  job: Job,
  decoder: ModelProto,
  file: string,
  { embeddingFile, names }: LanguageFacts,
): Promise<ModelProto> {
  const found = embeddingFile ? besideFile(file, embeddingFile) : embeddingGraphOf(job.files, file);
  if (found === undefined || !job.files.has(found)) {
    const missing = embeddingFile ?? 'embed_tokens.onnx';
    throw new Undrivable(`it takes "${names.inputs_embeds}", and no ${missing} lies beside it`);
  }
  return joinEmbedding(decoder, await ingestGraph(job, found), names.input_ids);
}

async function importDecoder(
  job: Job,
  model: ModelProto,
  file: string,
  ports: DecoderPorts,
  facts: LanguageFacts,
): Promise<LanguageManifest> {
  const logitCount = ports.logits.shape?.at(-1);
  const vocabularySize = typeof logitCount === 'number' ? logitCount : facts.vocabularySize;
  if (vocabularySize === undefined) {
    const message = `Neither "${file}" nor a config.json gives the size of the vocabulary.`;
    throw new StagecoachError(
      'config_unreadable',
      message,
      "Put the model's config.json beside it.",
    );
  }
  const tokenizer = await storeTokenizer(job, file);
  job.report({ text: 'Cutting into layers' });
  const cut = cutDecoder(model, ports, facts.hiddenSize);
  const blocks: Block[] = [];
  for (const { model: graph, ...declared } of cut.blocks)
    blocks.push(await storeBlock(job.blobs, graph, declared));
  // A graph that is whole and has no config shows its width only in its keys.
  const keys = ports.layers.flat().find(isKv);
  const width = blocks[0]?.activations[0]?.shape.at(-1) ?? (keys ? keys.heads * keys.size : 1);
  return {
    kind: 'language',
    version: MANIFEST_VERSION,
    blocks,
    notes: [...cut.notes, ...facts.notes],
    token_input: ports.tokenInput,
    feeds: [...cut.feeds],
    logits: ports.logits.name,
    in_place: cut.inPlace,
    batches: cut.batches,
    takes_one_token: ports.takesOneToken,
    ...(cut.exceedsFloat16 && { exceeds_float16: true }),
    context_limit: facts.contextLimit ?? ASSUMED_CONTEXT_LIMIT,
    hidden_size: facts.hiddenSize ?? width,
    vocabulary_size: vocabularySize,
    ...tokenizer,
    end_tokens: [...new Set([...facts.endTokens, ...tokenizer.end_tokens])],
    sampling: facts.sampling,
  };
}
