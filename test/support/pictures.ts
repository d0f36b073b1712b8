// Pictures, and tiny models whose answers follow from a picture's colours.
import sharp from 'sharp';
import { inlineTensor } from '../../src/main/models/nodes.ts';
import { tensorOf } from '../../src/shared/tensor-values.ts';
import { makeNode, onnx } from './graphs.ts';

export const plainPicture = (background: string, width = 40, height = 30) =>
  sharp({ create: { width, height, channels: 3, background } });

export function paintedPicture(
  width: number,
  height: number,
  colourAt: (x: number, y: number) => number[],
) {
  const values = Array.from({ length: width * height }, (_, index) =>
    colourAt(index % width, Math.floor(index / width)),
  );
  const channels = values[0].length as 3;
  return sharp(Uint8Array.from(values.flat()), { raw: { width, height, channels } });
}

/** Red, green, blue and white, in reading order. */
export const quarters = (width = 80, height = 40) =>
  paintedPicture(width, height, (x, y) => {
    const quarter = Number(x >= width / 2) + 2 * Number(y >= height / 2);
    return [0, 1, 2].map((colour) => (quarter === colour || quarter === 3 ? 255 : 0));
  });

const PIXELS = { pixel_values: ['float32', ['batch', 3, 'height', 'width']] } as never;
const PROCESSOR = {
  image_processor_type: 'ViTImageProcessor',
  size: 8,
  image_mean: 0,
  image_std: 0.5,
};

/** Its logits are the means of the red, the green and the blue, from 0 to 2. */
export const colourClassifier = (processor: object = {}) => ({
  'model.onnx': onnx(PIXELS, { logits: ['float32', ['batch', 3]] }, [
    makeNode('GlobalAveragePool', ['pixel_values'], ['means']),
    makeNode('Flatten', ['means'], ['logits']),
  ]),
  'config.json': {
    architectures: ['ViTForImageClassification'],
    id2label: { 0: 'red', 1: 'green', 2: 'blue' },
  },
  'preprocessor_config.json': { ...PROCESSOR, ...processor },
});

/** In any picture, it finds a "left" in the upper left quarter, a "right" that sticks out beside it, and nothing below. */
export function quarterDetector(modelType = 'detr') {
  const boxes = [0.25, 0.25, 0.5, 0.5, 0.875, 0.25, 0.75, 0.5, 0.25, 0.75, 0.5, 0.5];
  const logits =
    modelType === 'detr'
      ? tensorOf('scores', 'float32', [1, 3, 3], [2, 0, 0, 0, 3, 0, 1, 0, 2])
      : tensorOf('scores', 'float32', [1, 3, 2], [2, 1, -3, 3, -1, -2]);
  return {
    'model.onnx': onnx(
      PIXELS,
      { logits: ['float32', [...logits.shape]], pred_boxes: ['float32', [1, 3, 4]] },
      [
        makeNode('Identity', ['scores'], ['logits']),
        makeNode('Identity', ['boxes'], ['pred_boxes']),
      ],
      [logits, tensorOf('boxes', 'float32', [1, 3, 4], boxes)].map(inlineTensor),
    ),
    'config.json': {
      architectures: ['DetrForObjectDetection'],
      model_type: modelType,
      id2label: { 0: 'left', 1: 'right' },
    },
    'preprocessor_config.json': PROCESSOR,
  };
}

export const inFolder = (folder: string, files: object) =>
  Object.fromEntries(Object.entries(files).map(([name, file]) => [`${folder}/${name}`, file]));
