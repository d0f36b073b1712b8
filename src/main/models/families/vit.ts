import { z } from 'zod';
import { MAX_LAYERS } from '../cut/decoder-ports.ts';
import { patchTokens } from '../layers/convolution.ts';
import {
  firstToken,
  layerNorm,
  onlyFirstToken,
  plainMlp,
  selfAttention,
} from '../layers/encoder.ts';
import { add, apply, type Value } from '../layers/graph.ts';
import type { Ports } from '../layers/stateless.ts';
import { size, width } from './family.ts';
import {
  activationOf,
  checkHeads,
  dense,
  headOf,
  headSchema,
  labelCountOf,
  statelessFamily,
  type HeadConfig,
} from './stateless.ts';
import { allowOnly, unsupported } from './unsupported.ts';

const ATTENTION = [
  'attention.q_proj',
  'attention.k_proj',
  'attention.v_proj',
  'attention.o_proj',
] as const;
/** From the names that files have to those that transformers 5 has in memory, in this order. */
const RENAMED = [
  [/^vit\./, ''],
  [/^encoder\.layer\./, 'layers.'],
  [/attention\.attention\.([qkv])[a-z]+/, 'attention.$1_proj'],
  ['attention.output.dense', 'attention.o_proj'],
  ['intermediate.dense', 'mlp.fc1'],
  ['output.dense', 'mlp.fc2'],
] as const;

const sides = z.union([width.transform((side) => [side, side] as const), z.tuple([width, width])]);

const classifies = (config: HeadConfig): boolean =>
  headOf(config, { Model: false, ForMaskedImageModeling: false, ForImageClassification: true });

export const vit = statelessFamily({
  modelTypes: ['vit'],
  schema: headSchema.extend({
    hidden_size: width.default(768),
    intermediate_size: width.default(3072),
    num_hidden_layers: size.max(MAX_LAYERS).default(12),
    num_attention_heads: width.default(12),
    head_dim: size.nullish(),
    hidden_act: z.string().default('gelu'),
    layer_norm_eps: z.number().positive().default(1e-12),
    image_size: sides.default([224, 224]),
    patch_size: sides.default([16, 16]),
    num_channels: width.default(3),
  }),
  identify(stored, config) {
    const name = RENAMED.reduce<string>((own, [from, to]) => own.replace(from, to), stored);
    const isUnneeded =
      /^(pooler\.|decoder\.|embeddings\.mask_token)/.test(name) ||
      (name.startsWith('classifier.') && !classifies(config));
    return isUnneeded ? undefined : name;
  },
  describe(graph, config): Ports {
    const { hidden_size: hidden, num_attention_heads: heads, layer_norm_eps: epsilon } = config;
    const { image_size: image, patch_size: patch, num_channels: channels } = config;
    checkHeads(heads, hidden);
    allowOnly('head_dim', config.head_dim, hidden / heads);
    const activation = activationOf('hidden_act', config.hidden_act);
    const patches = Math.floor(image[0] / patch[0]) * Math.floor(image[1] / patch[1]);
    if (patches === 0) throw unsupported('patch_size', patch, 'only patches within "image_size"');
    const hasHead = classifies(config);

    const picture = { graph, name: 'pixel_values', width: channels };
    const tokens = patchTokens(picture, 'embeddings.patch_embeddings.projection', hidden, patch);
    const shape = [1, patches + 1, hidden];
    const positions = graph.parameter('embeddings.position_embeddings', { shape });
    const embedded = apply('Add', afterClassToken(tokens), [positions], 'embeddings');
    const last = graph.layers(embedded, config.num_hidden_layers, (x) => {
      const normed = layerNorm(x, 'layernorm_before', epsilon);
      // A picture's class follows from its first token, so the last layer needn't compute the others.
      const needed = hasHead && graph.layer?.isLast ? onlyFirstToken : (all: Value) => all;
      const attended = selfAttention(normed, ATTENTION, { heads }, needed(normed));
      const stream = add(needed(x), attended, 'residual');
      const after = layerNorm(stream, 'layernorm_after', epsilon);
      const branch = plainMlp(after, ['mlp.fc1', 'mlp.fc2'], config.intermediate_size, activation);
      return add(stream, branch, 'output');
    });
    const states = layerNorm(last, 'layernorm', epsilon);

    const inputs = { pixel_values: ['float32', ['batch_size', channels, ...image]] } as const;
    if (!hasHead)
      return {
        inputs,
        outputs: { last_hidden_state: [states, ['batch_size', patches + 1, hidden]] },
      };
    const labels = labelCountOf(config);
    const logits = dense(firstToken(states), 'classifier', labels);
    return { inputs, outputs: { logits: [logits, ['batch_size', labels]] } };
  },
});

/** Puts the learned token that gathers a picture's class before each picture's patches. */
function afterClassToken(patches: Value): Value {
  const { graph } = patches;
  const token = graph.parameter('embeddings.cls_token', { shape: [1, 1, patches.width] });
  const count = graph.node('Shape', ['pixel_values'], ['picture_count'], { end: 1n });
  const rest = graph.constant('class_tokens/rest', 'int64', [1, patches.width]);
  const shape = graph.node('Concat', [count, rest], ['class_tokens/shape'], { axis: 0n });
  const name = graph.node('Expand', [token, shape], ['class_tokens']);
  return apply('Concat', { ...patches, name }, [patches.name], 'tokens', { axis: 1n });
}
