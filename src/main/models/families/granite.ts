// Granite is a Llama with four multipliers. Its MLP may be routed experts, a shared one, or both.
import { z } from 'zod';
import { routedExperts, router } from '../layers/experts.ts';
import { add, apply, scaled, type Value } from '../layers/graph.ts';
import { embed, gatedMlp, head, linear } from '../layers/linear.ts';
import { addAndNorm, rmsNorm } from '../layers/norms.ts';
import {
  allowOnly,
  attentionOf,
  choiceOf,
  configSchema,
  expertCount,
  family,
  positions,
  QUERY_KEY_VALUE,
  tablesOf,
  unsupported,
  width,
} from './family.ts';
import { interleavedHeads } from './gguf.ts';
import { llama } from './llama.ts';

/** Granite 4's `model_type`, whether a model has Mamba layers and experts or not. */
const HYBRID = 'granitemoehybrid';
const multiplier = z.number().positive().default(1);

const schema = configSchema
  .extend({
    model_type: z.string(),
    max_position_embeddings: positions.default(2048),
    mlp_bias: z.boolean().nullish(),
    embedding_multiplier: multiplier,
    attention_multiplier: multiplier,
    residual_multiplier: multiplier,
    logits_scaling: multiplier,
    num_local_experts: expertCount.default(8),
    num_experts_per_tok: expertCount.default(2),
    shared_intermediate_size: width.or(z.literal(0)).nullish(),
    position_embedding_type: z.string().nullish(),
  })
  .transform(({ shared_intermediate_size: shared, ...config }) => ({
    ...config,
    num_local_experts: config.model_type === 'granite' ? 0 : config.num_local_experts,
    /** Of the MLP that every token goes through. */
    mlpWidth:
      {
        granite: config.intermediate_size,
        granitemoeshared: shared,
        [HYBRID]: shared ?? 1024,
      }[config.model_type] ?? 0,
  }));
type Config = z.infer<typeof schema>;

/** Beside experts, that MLP has another name, because its input can't be balanced. */
const mlpOf = (config: Config): string =>
  config.num_local_experts > 0 ? 'mlp.shared_expert' : 'mlp';

export const granite = family({
  modelTypes: ['granite', 'granitemoe', 'granitemoeshared', HYBRID],
  schema,
  renamed: (config) => ({
    'block_sparse_moe.input_linear': 'mlp.experts.gate_up_proj',
    'block_sparse_moe.output_linear': 'mlp.experts.down_proj',
    'block_sparse_moe.experts': 'mlp.experts',
    'block_sparse_moe.router.layer': 'mlp.gate',
    'block_sparse_moe.router': 'mlp.gate',
    'shared_mlp.input_linear': `${mlpOf(config)}.gate_up_proj`,
    'shared_mlp.output_linear': `${mlpOf(config)}.down_proj`,
  }),
  balanced: [...llama.balanced, 'mlp.shared_expert.down_proj'],
  gguf: {
    architectures: ['granite', 'granitemoe', 'granitehybrid'],
    config(metadata, usual) {
      // The converter describes Mamba layers even for a model that has none.
      metadata.ignore('ssm.conv_kernel', 'ssm.state_size', 'ssm.group_count', 'ssm.inner_size');
      metadata.ignore('ssm.time_step_rank', 'expert_shared_feed_forward_length');
      const rowsOf = (name: string): number | undefined => metadata.shapeOf(`blk.0.${name}`)?.[0];
      const rotates = metadata.read('rope.scaling.finetuned', z.boolean()) ?? true;
      return {
        model_type: HYBRID,
        layer_types: [
          metadata.perLayer('attention.head_count_kv')?.includes(0) ? 'mamba' : 'attention',
        ],
        position_embedding_type: rotates ? 'rope' : 'nope',
        embedding_multiplier: metadata.number('embedding_scale'),
        attention_multiplier: metadata.number('attention.scale') ?? Number(usual.head_dim) ** -0.5,
        residual_multiplier: metadata.number('residual_scale'),
        logits_scaling: metadata.number('logit_scale'),
        num_local_experts: usual.num_local_experts ?? 0,
        shared_intermediate_size: rowsOf('ffn_up.weight') ?? rowsOf('ffn_up_shexp.weight') ?? 0,
        mlp_bias: rowsOf('ffn_up.bias') !== undefined,
      };
    },
    tensors: (config) => ({
      ...interleavedHeads(config),
      ffn_gate_shexp: 'mlp.shared_expert.gate_proj',
      ffn_up_shexp: 'mlp.shared_expert.up_proj',
      ffn_down_shexp: 'mlp.shared_expert.down_proj',
    }),
  },
  describe(graph, config) {
    const isHybrid = config.model_type === HYBRID;
    if (isHybrid) refuseMamba(config);
    const rotates = !isHybrid || config.position_embedding_type === 'rope';
    const attention = attentionOf(graph, config, { rotates, scale: config.attention_multiplier });
    const norm = { epsilon: config.rms_norm_eps };
    const { attention_bias: bias, residual_multiplier: share } = config;
    const damped = (branch: Value): Value => (share === 1 ? branch : scaled(branch, share));
    const tables = tablesOf(config);
    const embedded = scaled(embed(graph, tables), config.embedding_multiplier);
    const hidden = graph.layers(embedded, config.num_hidden_layers, (x) => {
      const input = rmsNorm(x, 'input_layernorm', norm);
      const attended = attention.attend(attention.project(input, QUERY_KEY_VALUE, { bias }));
      const mixed = linear(attended, 'self_attn.o_proj', x.width, { bias });
      const [stream, normed] = addAndNorm(x, damped(mixed), 'post_attention_layernorm', norm);
      return add(stream, damped(feedForward(normed, config)), 'output');
    });
    return head(rmsNorm(hidden, 'norm', norm), tables, { factor: 1 / config.logits_scaling });
  },
});

/** Without `layer_types`, all layers are Mamba's. */
function refuseMamba({ layer_types: types, position_embedding_type: positions }: Config): void {
  const other = (types ?? [null]).find((type) => type !== 'attention' && type !== 'full_attention');
  if (other !== undefined)
    throw unsupported('layer_types', other, "Granite's attention layers, and not its Mamba layers");
  allowOnly('position_embedding_type', positions, 'rope', 'nope');
}

function feedForward(x: Value, config: Config): Value {
  const { num_local_experts: count, mlpWidth } = config;
  const name = mlpOf(config);
  const names = { gate: `${name}.gate_proj`, up: `${name}.up_proj`, down: `${name}.down_proj` };
  const shared = (): Value => gatedMlp(x, names, mlpWidth, { bias: config.mlp_bias });
  if (count === 0 && mlpWidth === 0)
    throw unsupported('num_local_experts', count, 'only layers with experts or a shared MLP');
  if (count === 0) return shared();
  const routed = routedExperts(x, router(x, 'mlp.gate', count), 'mlp.experts', {
    ...choiceOf(count, config.num_experts_per_tok),
    width: config.intermediate_size,
    renormalizes: true,
  });
  return mlpWidth > 0 ? apply('Add', routed, [shared().name]) : routed;
}
