// MPNet: RoBERTa's positions, and a learned score for how far apart two tokens are.
import { ACTIVATIONS } from '../layers/encoder.ts';
import type { Graph } from '../layers/graph.ts';
import { size } from './family.ts';
import { statelessFamily } from './stateless.ts';
import {
  encoderSchema,
  identifyInEncoder,
  positionsAfterPadding,
  textEncoder,
  tokenCount,
  type LayerNames,
} from './text-encoder.ts';
import { allowOnly } from './unsupported.ts';

const NAMES: LayerNames = {
  attention: ['attention.attn.q', 'attention.attn.k', 'attention.attn.v', 'attention.attn.o'],
  mlp: ['intermediate.dense', 'output.dense'],
  norms: ['attention.LayerNorm', 'output.LayerNorm'],
};
/** transformers has these three in its code, whatever the config says. */
const PAD_ID = 1;
const BUCKETS = 32;
const FARTHEST = 128;

export const mpnet = statelessFamily({
  modelTypes: ['mpnet'],
  schema: encoderSchema.extend({ relative_attention_num_buckets: size.nullish() }),
  identify: identifyInEncoder,
  describe(graph, config) {
    allowOnly('relative_attention_num_buckets', config.relative_attention_num_buckets, BUCKETS);
    return textEncoder(graph, config, {
      names: NAMES,
      summands: [positionsAfterPadding(graph, config, PAD_ID)],
      attentionBias: distanceScores(graph, config.num_attention_heads),
      classifier: ['classifier.dense', ACTIVATIONS.tanh, 'classifier.out_proj'],
    });
  },
});

/** Half the buckets are for keys after the query. Up to 8 each distance has its own, and then each doubling has two. */
function bucketOf(offset: number): number {
  const distance = Math.abs(offset);
  const bucket = distance < 8 ? distance : 8 + Math.floor(2 * Math.log2(distance / 8));
  return Math.min(bucket, BUCKETS / 2 - 1) + (offset > 0 ? BUCKETS / 2 : 0);
}

/** `[1, heads, queries, keys]`, for all layers. */
function distanceScores(graph: Graph, heads: number): string {
  const step = (operator: string, name: string, ...inputs: string[]): string =>
    graph.node(operator, inputs, [`distances/${name}`]);
  const integers = (name: string, values: number[], shape?: number[]): string =>
    graph.constant(`distances/${name}`, 'int64', values, shape);
  const [zero, one, farthest, last] = [0, 1, FARTHEST, 2 * FARTHEST].map((value) =>
    integers(`${value}`, [value], []),
  ) as [string, string, string, string];
  const keys = step('Range', 'keys', zero, step('Squeeze', 'count', tokenCount(graph)), one);
  const queries = step('Unsqueeze', 'queries', keys, integers('column', [1]));
  const shifted = step('Sub', 'shifted', step('Add', 'raised', keys, farthest), queries);
  const all = Array.from({ length: 2 * FARTHEST + 1 }, (_, index) => bucketOf(index - FARTHEST));
  const clipped = step('Clip', 'clipped', shifted, zero, last);
  const buckets = step('Gather', 'buckets', integers('all_buckets', all), clipped);
  const table = graph.parameter('encoder.relative_attention_bias.weight', {
    shape: [BUCKETS, heads],
  });
  const scores = step('Gather', 'scores', table, buckets);
  const byHead = graph.node('Transpose', [scores], ['distances/by_head'], { perm: [2n, 0n, 1n] });
  return step('Unsqueeze', 'bias', byHead, integers('batch_axis', [0]));
}
