// The plain ResNets of timm and torchvision: transformers' ResNet under other names.
import { z } from 'zod';
import { width } from './family.ts';
import { resnet, resnetSchema } from './resnet.ts';
import { statelessFamily } from './stateless.ts';
import { allowOnly, unsupported } from './unsupported.ts';

const BASIC = { layer_type: 'basic', hidden_sizes: [64, 128, 256, 512] };
const SIZES = new Map(
  Object.entries({
    resnet18: { ...BASIC, depths: [2, 2, 2, 2] },
    resnet26: { depths: [2, 2, 2, 2] },
    resnet34: { ...BASIC, depths: [3, 4, 6, 3] },
    resnet50: { depths: [3, 4, 6, 3] },
    resnet101: { depths: [3, 4, 23, 3] },
    resnet152: { depths: [3, 8, 36, 3] },
  }),
);

export const timm_resnet = statelessFamily({
  modelTypes: ['timm_wrapper'],
  schema: z.object({
    architecture: z.string(),
    num_classes: z.int().nonnegative().default(1000),
    global_pool: z.string().nullish(),
    model_args: z.looseObject({}).nullish(),
    pretrained_cfg: z.object({ input_size: z.tuple([width, width, width]).nullish() }).nullish(),
  }),
  identify(stored) {
    if (stored.endsWith('.num_batches_tracked')) return undefined;
    const part = (isConvolution: boolean): string =>
      isConvolution ? 'convolution' : 'normalization';
    const before = (number: string): number => Number(number) - 1;
    return stored
      .replace(/^timm_model\./, '')
      .replace(/^fc\./, 'classifier.1.')
      .replace(/^(conv|bn)1/, (_, kind) => `embedder.embedder.${part(kind === 'conv')}`)
      .replace(/^layer(\d)/, (_, stage: string) => `encoder.stages.${before(stage)}.layers`)
      .replace(/\.downsample\.([01])/, (_, index) => `.shortcut.${part(index === '0')}`)
      .replace(
        /\.(conv|bn)(\d)/,
        (_, kind, index: string) => `.layer.${before(index)}.${part(kind === 'conv')}`,
      );
  },
  describe(graph, own) {
    const sizes = SIZES.get(own.architecture);
    if (!sizes)
      throw unsupported(
        'architecture',
        own.architecture,
        `of timm's models only ${[...SIZES.keys()].join(', ')}`,
      );
    allowOnly('global_pool', own.global_pool, 'avg');
    if (Object.keys(own.model_args ?? {}).length > 0)
      throw unsupported('model_args', own.model_args, 'only the architecture as it is');
    const head = { architectures: ['ResNetForImageClassification'], num_labels: own.num_classes };
    const config = resnetSchema.parse({
      ...sizes,
      ...(own.num_classes > 0 && head),
      num_channels: own.pretrained_cfg?.input_size?.[0],
    });
    return resnet.describe(graph, config);
  },
});
