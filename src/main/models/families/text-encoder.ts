// What BERT and its descendants share: their settings, names, layer, heads and ports.
import { z } from 'zod';
import { DTYPES } from '../../../shared/tensor.ts';
import { MAX_LAYERS } from '../cut/decoder-ports.ts';
import {
  firstToken,
  layerNorm,
  normOfSum,
  onlyFirstToken,
  paddingMask,
  plainMlp,
  selfAttention,
  type Activation,
} from '../layers/encoder.ts';
import { apply, type Graph, type Value } from '../layers/graph.ts';
import { lookUp } from '../layers/linear.ts';
import type { Ports } from '../layers/stateless.ts';
import { positions, size, width } from './family.ts';
import {
  activationOf,
  checkHeads,
  dense,
  headOf,
  headSchema,
  labelCountOf,
  type HeadConfig,
} from './stateless.ts';
import { allowOnly } from './unsupported.ts';

/** With BERT's defaults. */
export const encoderSchema = headSchema.extend({
  vocab_size: size.default(30_522),
  hidden_size: width.default(768),
  intermediate_size: width.default(3072),
  num_hidden_layers: size.max(MAX_LAYERS).default(12),
  num_attention_heads: width.default(12),
  hidden_act: z.string().default('gelu'),
  layer_norm_eps: z.number().positive().default(1e-12),
  max_position_embeddings: positions.default(512),
  type_vocab_size: size.default(2),
  position_embedding_type: z.string().nullish(),
  is_decoder: z.boolean().nullish(),
  is_causal: z.boolean().nullish(),
  add_cross_attention: z.boolean().nullish(),
});
export type EncoderConfig = z.infer<typeof encoderSchema>;

/** What a family calls the parts of a layer. */
export interface LayerNames {
  readonly attention: readonly [query: string, key: string, value: string, output: string];
  readonly mlp: readonly [up: string, down: string];
  /** After the attention, and after the MLP. */
  readonly norms: readonly [string, string];
}

/** What one family does in its own way. */
interface Parts {
  readonly names: LayerNames;
  /** What is added to the tokens' rows: their positions', and perhaps their types'. */
  readonly summands: readonly string[];
  readonly takesTypes?: boolean;
  readonly attentionBias?: string;
  /** The two projections that classify a text by its first token, and what lies between them. */
  readonly classifier: readonly [string, Activation, string];
}

const TOKENS = ['batch_size', 'sequence_length'];
const BODY = /^(embeddings|encoder|layers)\./;
const BUFFERS = /^embeddings\.(position|token_type)_ids$/;

/** A checkpoint of pretraining serves as a plain encoder. */
function headIn(config: HeadConfig): 'none' | 'sequence' | 'token' {
  return headOf(config, {
    Model: 'none',
    ForMaskedLM: 'none',
    ForPreTraining: 'none',
    ForSequenceClassification: 'sequence',
    ForTokenClassification: 'token',
  });
}

/** `poolsFirst` says whether the family's classifier of texts begins with the model's pooler. */
export function identifyInEncoder(
  stored: string,
  config: HeadConfig,
  { poolsFirst = false } = {},
): string | undefined {
  const name = stored
    .replace(/^(bert|roberta|distilbert|mpnet)\./, '')
    .replace(/^(encoder|transformer)\.layer\./, 'layers.')
    .replace(/\.gamma$/, '.weight')
    .replace(/\.beta$/, '.bias');
  if (BODY.test(name)) return BUFFERS.test(name) ? undefined : name;
  const head = headIn(config);
  if (name.startsWith('pooler.')) return poolsFirst && head === 'sequence' ? name : undefined;
  // A classifier's other tensors are named to the owner, since they may belong to a head of its own.
  return head === 'none' || /^(cls|lm_head|vocab_\w+)\./.test(name) ? undefined : name;
}

export function tableOf(graph: Graph, kind: 'position' | 'token_type', shape: number[]): string {
  return graph.parameter(`embeddings.${kind}_embeddings.weight`, { shape });
}

/** How many tokens each text has, with its padding, as a list of one number. */
export function tokenCount(graph: Graph): string {
  return graph.node('Shape', ['input_ids'], ['token_count'], { start: 1n, end: 2n });
}

/** The rows of the positions 0, 1, 2 and so on. */
export function positionsFromZero(graph: Graph, config: EncoderConfig): string {
  const table = tableOf(graph, 'position', [config.max_position_embeddings, config.hidden_size]);
  const start = graph.constant('first_position', 'int64', [0]);
  return graph.node('Slice', [table, start, tokenCount(graph)], ['positions']);
}

/** RoBERTa's positions count on from the padding token's id, and that token itself isn't counted. */
export function positionsAfterPadding(graph: Graph, config: EncoderConfig, padId: number): string {
  const table = tableOf(graph, 'position', [config.max_position_embeddings, config.hidden_size]);
  const step = (operator: string, name: string, ...inputs: string[]): string =>
    graph.node(operator, inputs, [`positions/${name}`]);
  const pad = graph.constant('pad_id', 'int64', [padId], []);
  const isCounted = step('Not', 'is_counted', step('Equal', 'is_padding', 'input_ids', pad));
  const ones = graph.node('Cast', [isCounted], ['positions/ones'], {
    to: BigInt(DTYPES.int64.onnx),
  });
  const counts = step('CumSum', 'counts', ones, graph.constant('token_axis', 'int64', [1], []));
  const ids = step('Add', 'ids', step('Mul', 'own', counts, ones), pad);
  return graph.node('Gather', [table, ids], ['positions']);
}

export function textEncoder(graph: Graph, config: EncoderConfig, parts: Parts): Ports {
  const { hidden_size: hidden, num_attention_heads: heads, layer_norm_eps: epsilon } = config;
  allowOnly('position_embedding_type', config.position_embedding_type, 'absolute');
  allowOnly('is_decoder', config.is_decoder, false);
  allowOnly('is_causal', config.is_causal, false);
  allowOnly('add_cross_attention', config.add_cross_attention, false);
  checkHeads(heads, hidden);
  const activation = activationOf('hidden_act', config.hidden_act);
  const { names, attentionBias: bias } = parts;
  const head = headIn(config);

  const words = lookUp(graph, 'embeddings.word_embeddings', [config.vocab_size, hidden]);
  const summed = parts.summands.reduce((x, summand) => apply('Add', x, [summand]), words);
  const mask = paddingMask(graph);
  const embedded = layerNorm(summed, 'embeddings.LayerNorm', epsilon);
  const states = graph.layers(embedded, config.num_hidden_layers, (x) => {
    // A text's class follows from its first token, so the last layer needn't compute the others.
    const queries = head === 'sequence' && graph.layer?.isLast && !bias ? onlyFirstToken(x) : x;
    const attended = selfAttention(x, names.attention, { heads, mask, bias }, queries);
    const mixed = normOfSum(queries, attended, names.norms[0], epsilon);
    const branch = plainMlp(mixed, names.mlp, config.intermediate_size, activation);
    return normOfSum(mixed, branch, names.norms[1], epsilon);
  });

  const ids = ['int64', TOKENS] as const;
  const inputs = {
    input_ids: ids,
    attention_mask: ids,
    ...(parts.takesTypes && { token_type_ids: ids }),
  };
  if (head === 'none')
    return { inputs, outputs: { last_hidden_state: [states, [...TOKENS, hidden]] } };
  const labels = labelCountOf(config);
  const outputs = (logits: Value, ...shape: string[]): Ports['outputs'] => ({
    logits: [logits, [...shape, labels]],
  });
  if (head === 'token')
    return { inputs, outputs: outputs(dense(states, 'classifier', labels), ...TOKENS) };
  const [first, between, second] = parts.classifier;
  const logits = dense(between(dense(firstToken(states), first, hidden)), second, labels);
  return { inputs, outputs: outputs(logits, 'batch_size') };
}
