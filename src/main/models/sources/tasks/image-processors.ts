// Reads a preprocessor_config.json as transformers' image processors do, and timm's settings as timm does.
import { z } from 'zod';
import { limitInWords } from '../../../../shared/errors.ts';
import { at } from '../../../../shared/lists.ts';
import { filterSchema } from '../../../../shared/task-settings.ts';
import type { Preparation, Resize } from '../../tasks/pictures.ts';
import { Unserved } from './reader.ts';

/** The steps of a preparation, without what the graph's ports tell. */
export type Steps = Pick<
  Preparation,
  'resize' | 'filter' | 'crop' | 'rounds_crop' | 'channels' | 'scale' | 'mean' | 'std' | 'pad'
>;

const side = z.int().positive().nullish();
const sizeSchema = z.union([
  z.int().positive(),
  z
    .tuple([z.int().positive(), z.int().positive()])
    .transform(([height, width]): Sides => ({ height, width })),
  z.strictObject({
    ...{ height: side, width: side, shortest_edge: side, longest_edge: side },
    ...{ max_height: side, max_width: side },
  }),
]);
type Sides = Partial<
  Record<
    'height' | 'width' | 'shortest_edge' | 'longest_edge' | 'max_height' | 'max_width',
    number | null
  >
>;

const colours = z.union([
  z.number().transform((value) => [value, value, value]),
  z.tuple([z.number()]).transform(([value]) => [value, value, value]),
  z.array(z.number()).length(3),
]);

/** Any other key might change the result, and is refused. */
const settingsSchema = z
  .strictObject({
    do_resize: z.boolean(),
    size: sizeSchema,
    max_size: z.int().positive(),
    default_to_square: z.boolean(),
    /** Pillow's number of the filter. */
    resample: z.int().min(0).max(5),
    crop_pct: z.number().positive(),
    do_center_crop: z.boolean(),
    crop_size: sizeSchema,
    do_rescale: z.boolean(),
    rescale_factor: z.number().positive(),
    rescale_offset: z.boolean(),
    do_normalize: z.boolean(),
    image_mean: colours,
    image_std: colours,
    include_top: z.boolean(),
    do_flip_channel_order: z.boolean(),
    do_pad: z.boolean(),
    pad_size: sizeSchema,
  })
  .partial();
type Settings = z.infer<typeof settingsSchema>;

/** These concern training, other kinds of input, or how transformers itself computes. */
const WITHOUT_EFFECT = [
  ...['image_processor_type', 'feature_extractor_type', 'processor_class', '_processor_class'],
  ...['_valid_processor_keys', 'format', 'do_convert_annotations', 'return_segmentation_masks'],
  ...['do_reduce_labels', 'reduce_labels', 'do_convert_rgb', 'pad_and_return_pixel_mask'],
  ...['data_format', 'input_data_format', 'device', 'disable_grouping', 'return_tensors'],
  ...['use_fast', 'transformers_version', 'do_flip_channels'],
];

interface Processor extends Settings {
  /** The models that use it where their file names no processor. */
  readonly models: readonly string[];
  /** Its steps, where they are not the usual ones for its settings. */
  readonly differs?: (steps: Steps, settings: Settings) => Partial<Steps>;
}

export const IMAGENET = { image_mean: [0.485, 0.456, 0.406], image_std: [0.229, 0.224, 0.225] };
const CLIP = {
  image_mean: [0.48145466, 0.4578275, 0.40821073],
  image_std: [0.26862954, 0.26130258, 0.27577711],
};
const USUAL = {
  ...{ do_resize: true, size: 224, default_to_square: true, resample: 2 },
  ...{ do_rescale: true, rescale_factor: 1 / 255, do_normalize: true },
  ...{ image_mean: [0.5, 0.5, 0.5], image_std: [0.5, 0.5, 0.5] },
};
const BICUBIC = { resample: 3 };
const CROPS = { default_to_square: false, do_center_crop: true, crop_size: 224 };
const DETR = { ...IMAGENET, size: 800, max_size: 1333, default_to_square: false, do_pad: true };

const square = (width: number): { width: number; height: number } => ({ width, height: width });
const cover = (edge: number): Resize => ({ to: 'cover', ...square(Math.floor(edge)) });

/** Each processor's defaults, by the start of its name. */
const PROCESSORS: Readonly<Record<string, Processor>> = {
  ViT: { models: ['vit', 'vit_msn', 'swin', 'swinv2', 'swiftformer', 'dinat'] },
  DeiT: { models: ['deit'], ...BICUBIC, size: 256, do_center_crop: true, crop_size: 224 },
  Beit: { models: ['beit', 'data2vec-vision'], ...BICUBIC, crop_size: 224 },
  Siglip: { models: ['siglip'], ...BICUBIC, size: square(224), default_to_square: false },
  CLIP: { models: ['clip'], ...BICUBIC, ...CROPS, ...CLIP },
  Bit: { models: ['bit', 'dinov2', 'focalnet'], ...BICUBIC, ...CROPS, ...CLIP },
  MobileNetV1: { models: ['mobilenet_v1'], ...CROPS, size: 256 },
  MobileNetV2: { models: ['mobilenet_v2'], ...CROPS, size: 256 },
  MobileViT: {
    ...{ models: ['mobilevit', 'mobilevitv2'], ...BICUBIC, ...CROPS, crop_size: 256 },
    do_flip_channel_order: true,
    differs: (_, { do_flip_channel_order: flips }) => ({
      ...{ mean: [0, 0, 0], std: [1, 1, 1] },
      channels: flips ? 'bgr' : 'rgb',
    }),
  },
  ConvNext: {
    ...{ models: ['convnext', 'convnextv2', 'resnet', 'regnet', 'cvt'], ...BICUBIC },
    ...{ size: 384, default_to_square: false, crop_pct: 0.875 },
    differs({ resize, crop }, { crop_pct: share = 1 }) {
      if (resize?.to !== 'cover') return {};
      // From this size on, it stretches the whole picture.
      if (resize.width >= 384) return { resize: { ...resize, to: 'exact' } };
      return { resize: cover(resize.width / share), crop: crop ?? square(resize.width) };
    },
  },
  PoolFormer: {
    ...{ models: ['poolformer'], ...BICUBIC, ...CROPS, ...IMAGENET, crop_pct: 0.9 },
    differs: ({ resize }, { crop_pct: share = 1 }) =>
      resize && 'width' in resize ? { resize: cover(resize.width / share) } : {},
  },
  Levit: {
    ...{ models: ['levit'], ...BICUBIC, ...CROPS, ...IMAGENET },
    differs: ({ resize }) =>
      resize?.to === 'cover' ? { resize: cover((256 / 224) * resize.width) } : {},
  },
  EfficientNet: {
    ...{ models: ['efficientnet'], ...BICUBIC, size: 346, crop_size: 289, include_top: true },
    differs: ({ mean, std }, { rescale_offset, do_rescale, include_top, image_std = std }) => ({
      mean: mean.map((value) => value + Number(rescale_offset === true && do_rescale)),
      std: std.map((value, colour) => value * (include_top ? at(image_std, colour) : 1)),
    }),
  },
  Detr: { models: ['detr', 'table-transformer'], ...DETR },
  ConditionalDetr: { models: ['conditional_detr', 'dab-detr'], ...DETR },
  DeformableDetr: { models: ['deformable_detr', 'lw_detr'], ...DETR },
  Yolos: {
    ...{ models: ['yolos'], ...DETR },
    differs: ({ resize }) =>
      resize?.to === 'edges' ? { resize: { ...resize, multiple: 16 } } : {},
  },
  RTDetr: {
    ...{ models: ['rt_detr', 'rt_detr_v2', 'd_fine'], ...IMAGENET },
    ...{ size: square(640), default_to_square: false, do_normalize: false },
  },
};

function processorOf(file: Record<string, unknown>, modelType: unknown): Processor {
  const named = file.image_processor_type ?? file.feature_extractor_type;
  if (typeof named === 'string') {
    const name = named.replace(/(ImageProcessor(Fast|Pil)?|FeatureExtractor)$/, '');
    if (Object.hasOwn(PROCESSORS, name)) return PROCESSORS[name] as Processor;
    throw new Unserved(`its pictures are prepared by ${named}, which is not supported`);
  }
  const usual = Object.values(PROCESSORS).find(({ models }) => models.includes(String(modelType)));
  if (usual) return usual;
  throw new Unserved('its preprocessor_config.json has no "image_processor_type"');
}

function parseSettings(file: Record<string, unknown>): Settings {
  const given = Object.entries(file).filter(
    ([key, value]) => value !== null && !WITHOUT_EFFECT.includes(key),
  );
  const { data, error } = settingsSchema.safeParse(Object.fromEntries(given), {
    error: limitInWords,
  });
  if (data) return data;
  const issue = at(error.issues, 0);
  const isUnknown = issue.code === 'unrecognized_keys';
  const key = [...issue.path, ...(isUnknown ? issue.keys.slice(0, 1) : [])].join('.');
  const fault = isUnknown ? 'which is not supported' : `with a wrong value (${issue.message})`;
  throw new Unserved(`its preprocessor_config.json has "${key}", ${fault}`);
}

function resizeOf({ size = {}, default_to_square: isSquare, max_size }: Settings): Resize {
  const edges = { shortest_edge: size as number, longest_edge: max_size };
  const sides: Sides = typeof size !== 'number' ? size : isSquare ? square(size) : edges;
  const { shortest_edge: shortest, longest_edge: longest, max_width, max_height } = sides;
  if (shortest && longest) return { to: 'edges', shortest, longest, multiple: 1 };
  if (shortest) return cover(shortest);
  if (max_width && max_height) return { to: 'fit', width: max_width, height: max_height };
  return { to: 'exact', ...exactSize(sides, 'size') };
}

function exactSize(
  size: number | Sides | undefined,
  key: string,
): Record<'width' | 'height', number> {
  if (typeof size === 'number') return square(size);
  if (size?.width && size.height) return { width: size.width, height: size.height };
  throw new Unserved(`its preprocessor_config.json has no height and width in "${key}"`);
}

/** `modelType` is that of config.json. */
export function stepsOfProcessor(json: unknown, modelType: unknown): Steps {
  const file = z.record(z.string(), z.unknown()).safeParse(json).data;
  if (!file) throw new Unserved('its preprocessor_config.json holds no settings');
  const { differs, ...defaults } = processorOf(file, modelType);
  const settings = { ...USUAL, ...defaults, ...parseSettings(file) };
  const { do_normalize: normalizes, do_pad: pads, pad_size: padSize } = settings;
  const steps: Steps = {
    resize: settings.do_resize ? resizeOf(settings) : undefined,
    filter: at(filterSchema.options, settings.resample),
    crop: settings.do_center_crop ? exactSize(settings.crop_size, 'crop_size') : undefined,
    channels: 'rgb',
    scale: settings.do_rescale ? settings.rescale_factor : 1,
    mean: normalizes ? settings.image_mean : [0, 0, 0],
    std: normalizes ? settings.image_std : [1, 1, 1],
    pad: pads && padSize !== undefined ? exactSize(padSize, 'pad_size') : undefined,
  };
  return { ...steps, ...differs?.(steps, settings) };
}

const timmSchema = z.object({
  input_size: z.tuple([z.int(), z.int().positive(), z.int().positive()]),
  interpolation: filterSchema.default('bicubic'),
  crop_pct: z.number().positive().default(0.875),
  crop_mode: z.enum(['center', 'squash']).default('center'),
  mean: colours.default(IMAGENET.image_mean),
  std: colours.default(IMAGENET.image_std),
});

/** Reads the `pretrained_cfg` of a config.json. */
export function stepsOfTimm(json: unknown): Steps {
  const { data, error } = timmSchema.safeParse(json);
  if (!data) {
    const key = ['pretrained_cfg', ...at(error.issues, 0).path].join('.');
    throw new Unserved(`its config.json has a "${key}" that is not supported`);
  }
  const {
    input_size: [, height, width],
    crop_pct: share,
    mean,
    std,
  } = data;
  const sides = { width: Math.floor(width / share), height: Math.floor(height / share) };
  return {
    resize: { to: data.crop_mode === 'center' ? 'cover' : 'exact', ...sides },
    ...{ filter: data.interpolation, crop: { width, height }, rounds_crop: true },
    ...{ channels: 'rgb', scale: 1 / 255, mean, std },
  };
}
