import { StagecoachError } from '../../shared/errors.ts';
import type { ModelSummary } from '../../shared/status.ts';
import type { Tensor, TensorInfo } from '../../shared/tensor.ts';

/** A larger picture is scaled down to this, since some browsers give no larger canvas. */
const LONGEST_SIDE = 4096;

export type Picture = ImageBitmap | OffscreenCanvas;

export function isGreyPicture({ dtype, shape }: TensorInfo | Tensor): boolean {
  return dtype === 'uint8' && shape?.length === 2;
}

/** The input of a model that turns one colour picture into a grey one. */
export function pictureInputOf({ inputs, outputs }: ModelSummary): TensorInfo | undefined {
  const [input, ...others] = inputs;
  const takesPicture =
    input?.dtype === 'uint8' && input.shape?.length === 3 && input.shape[2] === 3;
  return takesPicture && others.length === 0 && outputs.some(isGreyPicture) ? input : undefined;
}

export async function readPicture(file: File): Promise<Picture> {
  try {
    return await createImageBitmap(file);
  } catch {
    const message = `"${file.name}" can't be read as a picture.`;
    throw new StagecoachError('file_damaged', message, 'Choose a PNG, JPEG or WebP file.');
  }
}

function brushFor(width: number, height: number): OffscreenCanvasRenderingContext2D {
  const brush = new OffscreenCanvas(width, height).getContext('2d');
  if (!brush) throw new Error('This browser gives no canvas to draw on');
  return brush;
}

export function pngOf(pixels: ImageData): Promise<Blob> {
  const brush = brushFor(pixels.width, pixels.height);
  brush.putImageData(pixels, 0, 0);
  return brush.canvas.convertToBlob();
}

/** The picture's pixels, at the size that the input demands if it demands one. */
export function pixelsFor({ shape }: TensorInfo, picture: Picture): ImageData {
  const scale = Math.min(LONGEST_SIDE / Math.max(picture.width, picture.height), 1);
  const side = (declared: unknown, own: number): number =>
    typeof declared === 'number' && declared > 0 ? declared : Math.ceil(own * scale);
  const [width, height] = [side(shape?.[1], picture.width), side(shape?.[0], picture.height)];
  const brush = brushFor(width, height);
  brush.fillStyle = 'white';
  brush.fillRect(0, 0, width, height);
  brush.drawImage(picture, 0, 0, width, height);
  return brush.getImageData(0, 0, width, height);
}

export function tensorOfPixels(name: string, { width, height, data }: ImageData): Tensor {
  const colours = new Uint8Array(height * width * 3);
  for (let index = 0; index < colours.length; index++)
    colours[index] = data[index + Math.floor(index / 3)] ?? 0;
  return { name, dtype: 'uint8', shape: [height, width, 3], data: colours };
}

export function pixelsOfGrey({ shape: [height = 1, width = 1], data }: Tensor): ImageData {
  const pixels = new ImageData(width, height);
  pixels.data.fill(255);
  const { data: rgba } = pixels;
  data.forEach((grey, index) => {
    rgba[4 * index] = rgba[4 * index + 1] = rgba[4 * index + 2] = grey;
  });
  return pixels;
}
