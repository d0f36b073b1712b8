// Reads the facts of image classification and object detection, from a model's files and its owner's words.
import { at } from '../../../../shared/lists.ts';
import type { TaskSettings } from '../../../../shared/task-settings.ts';
import { describeTensor } from '../../../../shared/tensor.ts';
import { ignore } from '../../../../shared/waiting.ts';
import { preparationSchema, type Preparation } from '../../tasks/pictures.ts';
import { IMAGENET, stepsOfProcessor, stepsOfTimm, type Steps } from './image-processors.ts';
import { labelsOf } from './labels.ts';
import { outputOf, Unserved, type Clues, type TaskReader } from './reader.ts';
import { scoringOf } from './text.ts';

type Size = NonNullable<Preparation['crop']>;

const MASK = 'pixel_mask';
/** These score with softmax. The detectors that came after them use a sigmoid. */
const WITH_NO_OBJECT_CLASS = ['detr', 'yolos', 'table-transformer'];

const three = (value: number | number[]): number[] =>
  typeof value === 'number' ? [value, value, value] : value;

const PIXELS = {
  imagenet: { scale: 1 / 255, mean: IMAGENET.image_mean, std: IMAGENET.image_std },
  '0..1': { scale: 1 / 255, mean: three(0), std: three(1) },
  '-1..1': { scale: 1 / 255, mean: three(0.5), std: three(0.5) },
  '0..255': { scale: 1, mean: three(0), std: three(1) },
};

const valuesSchema = preparationSchema.pick({ scale: true, mean: true, std: true });

function fixedSize(height: unknown, width: unknown): Size | undefined {
  return typeof height === 'number' && typeof width === 'number' ? { width, height } : undefined;
}

interface Ports extends Pick<Preparation, 'input' | 'dtype' | 'channels_last' | 'mask'> {
  readonly isGrey: boolean;
  readonly size: Size | undefined;
}

function portsOf({ inputs }: Clues): Ports {
  const mask = inputs.find(({ name }) => name === MASK);
  const [input, other] = inputs.filter((port) => !port.optional && port !== mask);
  if (!input) throw new Unserved('its graph has no input');
  if (other) throw new Unserved(`its graph takes both "${input.name}" and "${other.name}"`);
  const shape = input.shape ?? [null, null, null, null];
  const isColours = (size: unknown): boolean => size === 1 || size === 3;
  const isLast = !isColours(shape[1]) && isColours(shape[3]);
  const [colours, height, width] = isLast ? [shape[3], shape[1], shape[2]] : shape.slice(1);
  const dtype = preparationSchema.shape.dtype.safeParse(input.dtype ?? 'float32').data;
  const isPicture = shape.length === 4 && (typeof colours !== 'number' || isColours(colours));
  if (!dtype || !isPicture || (typeof shape[0] === 'number' && shape[0] !== 1))
    throw new Unserved(
      `its input "${input.name}" is ${describeTensor(input)}, and not one picture`,
    );
  return {
    ...{ input: input.name, dtype, channels_last: isLast },
    mask: mask && { input: MASK, size: fixedSize(mask.shape?.[1], mask.shape?.[2]) },
    isGrey: colours === 1,
    size: fixedSize(height, width),
  };
}

/** The size that every picture has after these steps, if there is one. */
function finalSize({ resize, crop, pad }: Partial<Steps>): Size | undefined {
  return pad ?? crop ?? (resize?.to === 'exact' ? resize : undefined);
}

function saidSize({ size }: Partial<TaskSettings>): Size | undefined {
  if (size === undefined) return undefined;
  const sides = String(size).split('x').map(Number);
  return { width: at(sides, 0), height: at(sides, sides.length - 1) };
}

function geometryOf(size: Size, share: number | undefined): Pick<Steps, 'resize' | 'crop' | 'pad'> {
  const { width, height } = size;
  const none = { crop: undefined, pad: undefined };
  if (share === undefined) return { ...none, resize: { to: 'exact', width, height } };
  const covered = { width: Math.floor(width / share), height: Math.floor(height / share) };
  return { ...none, resize: { to: 'cover', ...covered }, crop: { width, height } };
}

/** The files' steps, with what the owner has said in their place. */
function withSaid(
  filed: Partial<Steps> | undefined,
  said: Partial<TaskSettings>,
  ports: Ports,
): Steps {
  const size = saidSize(said) ?? finalSize(filed ?? {}) ?? ports.size;
  const isReshaped = !filed || (said.size ?? said.crop_pct) !== undefined;
  if (isReshaped && !size) throw new Unserved('nothing says what "size" its pictures have');
  const isNormalized = (said.mean ?? said.std) !== undefined;
  const implied = ports.dtype === 'uint8' ? PIXELS['0..255'] : isNormalized && PIXELS['0..1'];
  const own = valuesSchema.safeParse(filed).data;
  const values = said.pixels ? PIXELS[said.pixels] : (own ?? implied);
  // A guess would give wrong labels without any error.
  if (!values) {
    const choices = Object.keys(PIXELS).join(', ');
    throw new Unserved(`nothing says which values its "pixels" have (${choices})`);
  }
  const mean = three(said.mean ?? values.mean);
  if (values.scale < 1 && said.mean !== undefined && mean.some((value) => value > 1))
    throw new Unserved('its "mean" is above 1, which needs "pixels" of 0..255');
  return {
    ...filed,
    ...(isReshaped && size && geometryOf(size, said.crop_pct)),
    filter: said.resample ?? filed?.filter ?? 'bilinear',
    channels: ports.isGrey ? 'grey' : (said.channels ?? filed?.channels ?? 'rgb'),
    ...{ scale: values.scale, mean, std: three(said.std ?? values.std) },
  };
}

/** A stored model's steps, without what its owner no longer says. */
function earlierSteps({ earlier, withdrawn = [] }: Clues): Partial<Steps> | undefined {
  if (!earlier || !('picture' in earlier)) return undefined;
  const size = finalSize(earlier.picture);
  const lacks = (...keys: (keyof TaskSettings)[]): boolean =>
    keys.some((key) => withdrawn.includes(key));
  return {
    ...earlier.picture,
    ...(lacks('pixels', 'mean', 'std') && { scale: undefined }),
    ...(lacks('crop_pct') && size && geometryOf(size, undefined)),
    ...(lacks('resample') && { filter: undefined }),
    ...(lacks('channels') && { channels: undefined }),
  };
}

/** What the model's files say, or else what it had before its task was said anew. */
async function filedSteps(clues: Clues): Promise<Partial<Steps> | undefined> {
  const { job, file, config, said } = clues;
  const json = await job.files.jsonNear(file, 'preprocessor_config.json');
  try {
    if (json !== undefined) return stepsOfProcessor(json, config.model_type);
    if (config.pretrained_cfg !== undefined) return stepsOfTimm(config.pretrained_cfg);
  } catch (error) {
    // The owner may say all that a file which we can't follow would have said.
    if (!(error instanceof Unserved && said?.pixels)) throw error;
  }
  if (!said) throw new Unserved('no preprocessor_config.json lies beside it');
  return earlierSteps(clues);
}

async function preparationOf(clues: Clues): Promise<Preparation> {
  const ports = portsOf(clues);
  const steps = withSaid(await filedSteps(clues), clues.said ?? {}, ports);
  const [made, wanted] = [finalSize(steps), ports.size];
  if (wanted && (made?.width !== wanted.width || made.height !== wanted.height)) {
    const sizes = made ? `${made.width}x${made.height}` : 'of many sizes';
    const takes = `its graph takes only the "size" ${wanted.width}x${wanted.height}`;
    throw new Unserved(`${takes}, and its pictures would be ${sizes}`);
  }
  if (ports.dtype === 'uint8' && (steps.scale !== 1 || steps.mean.some(Boolean)))
    throw new Unserved('its graph takes bytes, so its "pixels" must be 0..255');
  const { data, error } = preparationSchema.safeParse({ ...steps, ...ports });
  if (data) return data;
  throw new Unserved(`its pictures' "${at(error.issues, 0).path.join('.')}" is out of range`);
}

export const imageClassification: TaskReader = {
  name: 'image-classification',
  recognizes: ({ architecture, config }) =>
    /ForImageClassification(WithTeacher)?$/.test(architecture) ||
    ('pretrained_cfg' in config && config.num_classes !== 0),
  async read(clues) {
    const picture = await preparationOf(clues);
    const logits = outputOf(clues, ['logits']);
    // Older graphs end in [1, classes, 1, 1].
    const [classes = 1, ...others] = logits.shape?.slice(1).filter((size) => size !== 1) ?? [null];
    if (others.length > 0) {
      const what = `its output "${logits.name}" is ${describeTensor(logits)}`;
      throw new Unserved(`${what}, and not a score for each class`);
    }
    const count = logits.shape?.length === 1 ? logits.shape[0] : classes;
    // timm has its own key for them.
    const config = { id2label: { ...(clues.config.label_names as object) }, ...clues.config };
    const labels = await labelsOf({ ...clues, config }, count);
    const activation = scoringOf(clues, labels);
    return { name: 'image-classification', picture, output: logits.name, labels, activation };
  },
};

export const objectDetection: TaskReader = {
  name: 'object-detection',
  recognizes: ({ architecture }) => architecture.endsWith('ForObjectDetection'),
  async read(clues) {
    const { outputs, config, said } = clues;
    const boxes = outputs.find(({ name }) => name === 'pred_boxes');
    if (!boxes)
      throw new Unserved('its graph does not give "logits" and "pred_boxes", as DETR does');
    const picture = await preparationOf(clues);
    if (picture.crop)
      throw new Unserved('things are sought in the whole picture, so it takes no crop');
    const logits = outputOf({ ...clues, outputs: outputs.filter((port) => port !== boxes) }, [
      'logits',
    ]);
    const classes = logits.shape?.at(-1);
    const named = await labelsOf(clues).catch(ignore);
    if (typeof config.model_type !== 'string' && !named && !said?.activation)
      throw new Unserved('it needs its "labels" or its "activation", to tell how it scores');
    const hasNoObject =
      typeof config.model_type === 'string'
        ? WITH_NO_OBJECT_CLASS.includes(config.model_type)
        : named?.length !== classes;
    const activation = said?.activation ?? (hasNoObject ? 'softmax' : 'sigmoid');
    if (activation === 'none') throw new Unserved('its "activation" must be softmax or sigmoid');
    const count = typeof classes === 'number' ? classes - Number(activation === 'softmax') : null;
    return {
      ...{ name: 'object-detection', picture, output: logits.name, activation },
      labels: await labelsOf(clues, count),
      boxes: boxes.name,
    };
  },
};
