import { z } from 'zod';
import { batchNorm, convolution } from '../layers/convolution.ts';
import { add, apply, type Graph, type Value } from '../layers/graph.ts';
import type { Ports } from '../layers/stateless.ts';
import { size, width } from './family.ts';
import {
  activationOf,
  dense,
  headOf,
  headSchema,
  labelCountOf,
  statelessFamily,
  type HeadConfig,
} from './stateless.ts';
import { allowOnly, unsupported } from './unsupported.ts';

const MAX_STAGES = 8;
const MAX_DEPTH = 200;
/** A bottleneck's inner convolutions have this many times fewer channels. */
const REDUCTION = 4;

export const resnetSchema = headSchema.extend({
  num_channels: width.default(3),
  embedding_size: width.default(64),
  hidden_sizes: z.array(width).min(1).max(MAX_STAGES).default([256, 512, 1024, 2048]),
  depths: z.array(size.max(MAX_DEPTH)).default([3, 4, 6, 3]),
  layer_type: z.string().default('bottleneck'),
  hidden_act: z.string().default('relu'),
  downsample_in_first_stage: z.boolean().default(false),
  downsample_in_bottleneck: z.boolean().default(false),
});
type Config = z.infer<typeof resnetSchema>;

const classifies = (config: HeadConfig): boolean =>
  headOf(config, { Model: false, ForImageClassification: true });

export const resnet = statelessFamily({
  modelTypes: ['resnet'],
  schema: resnetSchema,
  identify(stored, config) {
    const isUnneeded =
      stored.endsWith('.num_batches_tracked') ||
      (stored.startsWith('classifier.') && !classifies(config));
    return isUnneeded ? undefined : stored.replace(/^resnet\./, '');
  },
  describe,
});

function describe(graph: Graph, config: Config): Ports {
  const { hidden_sizes: widths, depths, num_channels: channels } = config;
  allowOnly('layer_type', config.layer_type, 'basic', 'bottleneck');
  if (depths.length !== widths.length)
    throw unsupported('depths', depths, 'only one depth for each of "hidden_sizes"');
  const activation = activationOf('hidden_act', config.hidden_act);

  const picture = { graph, name: 'pixel_values', width: channels };
  const stem = activation(unit(picture, 'embedder.embedder', config.embedding_size, 7, 2));
  const window = { kernel_shape: [3n, 3n], strides: [2n, 2n], pads: [1n, 1n, 1n, 1n] };
  let x = apply('MaxPool', stem, [], 'embedder.pooler', window);
  for (const [stage, stageWidth] of widths.entries()) {
    for (let index = 0; index < (depths[stage] ?? 0); index++) {
      const halves = index === 0 && (stage > 0 || config.downsample_in_first_stage);
      x = block(x, `encoder.stages.${stage}.layers.${index}`, stageWidth, halves ? 2 : 1, config);
    }
  }
  const pooled = apply('GlobalAveragePool', x, [], 'pooler');

  const inputs = {
    pixel_values: ['float32', ['batch_size', channels, 'height', 'width']],
  } as const;
  if (!classifies(config)) {
    const outputs = {
      last_hidden_state: [x, ['batch_size', x.width, 'rows', 'columns']],
      pooler_output: [pooled, ['batch_size', x.width, 1, 1]],
    } as const;
    return { inputs, outputs };
  }
  const labels = labelCountOf(config);
  const logits = dense(apply('Flatten', pooled), 'classifier.1', labels);
  return { inputs, outputs: { logits: [logits, ['batch_size', labels]] } };
}

/** A square convolution and its norm. */
function unit(x: Value, name: string, channels: number, side: number, stride = 1): Value {
  const options = { kernel: [side, side], stride, padding: Math.floor(side / 2) };
  const convolved = convolution(x, `${name}.convolution`, channels, options);
  return batchNorm(convolved, `${name}.normalization`);
}

function block(x: Value, name: string, channels: number, stride: number, config: Config): Value {
  const activation = activationOf('hidden_act', config.hidden_act);
  const narrow = Math.floor(channels / REDUCTION);
  const [first, second] = config.downsample_in_bottleneck ? [stride, 1] : [1, stride];
  const units: [channels: number, side: number, stride?: number][] =
    config.layer_type === 'basic'
      ? [
          [channels, 3, stride],
          [channels, 3],
        ]
      : [
          [narrow, 1, first],
          [narrow, 3, second],
          [channels, 1],
        ];
  // transformers gives these the configured activation only after the sum, and ReLU between them.
  const branch = units.reduce(
    (y, sizes, index) => unit(index > 0 ? apply('Relu', y) : y, `${name}.layer.${index}`, ...sizes),
    x,
  );
  const keepsShape = x.width === channels && stride === 1;
  const shortcut = keepsShape ? x : unit(x, `${name}.shortcut`, channels, 1, stride);
  return activation(add(branch, shortcut, name));
}
