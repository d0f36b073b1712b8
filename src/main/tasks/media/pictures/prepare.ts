// Turns a picture into a graph's inputs, as transformers' image processors do.
import { StagecoachError } from '../../../../shared/errors.ts';
import { at } from '../../../../shared/lists.ts';
import { halfFromFloat } from '../../../../shared/tensor-values.ts';
import { bytesOf, DTYPES, type Tensor } from '../../../../shared/tensor.ts';
import type { Preparation, Resize } from '../../../models/tasks/pictures.ts';
import { openPicture, resizePicture, type PictureSource } from './decode.ts';
import type { Pixels, Region, Size } from './resample.ts';

/** As Python's `round`, which takes a half to the even number. */
function roundToEven(value: number): number {
  return value % 1 === 0.5 ? 2 * Math.round(value / 2) : Math.round(value);
}

/** The order of the operations is transformers', since a last bit decides on a pixel. */
function resizedSides({ width, height }: Size, resize: Resize): [number, number] {
  switch (resize.to) {
    case 'exact':
      return [resize.width, resize.height];
    case 'fit': {
      const factor = Math.min(resize.height / height, resize.width / width);
      return [width * factor, height * factor];
    }
    case 'cover':
      return width * resize.height <= height * resize.width
        ? [resize.width, (resize.width * height) / width]
        : [(resize.height * width) / height, resize.height];
    case 'edges': {
      const [short, long] = [Math.min(width, height), Math.max(width, height)];
      const isTooLong = (long / short) * resize.shortest > resize.longest;
      const exact = isTooLong ? (resize.longest * short) / long : resize.shortest;
      const edge = roundToEven(exact);
      const other = edge === short ? long : (exact * long) / short;
      return width < height ? [edge, other] : [other, edge];
    }
  }
}

export function resizedSize(size: Size, resize: Resize | undefined): Size {
  if (!resize) return { width: size.width, height: size.height };
  const multiple = resize.to === 'edges' ? resize.multiple : 1;
  const whole = (side: number): number => Math.max(Math.floor(side / multiple), 1) * multiple;
  const [width, height] = resizedSides(size, resize);
  return { width: whole(width), height: whole(height) };
}

/** The middle of `outer` that has the size of `inner`, or less where `outer` is smaller. */
function middleOf(outer: Size, inner: Size, round = Math.floor): Region {
  const [width, height] = [
    Math.min(outer.width, inner.width),
    Math.min(outer.height, inner.height),
  ];
  return {
    left: round((outer.width - width) / 2),
    top: round((outer.height - height) / 2),
    width,
    height,
  };
}

function withBlackBorder(pixels: Pixels, size: Size): Pixels {
  if (pixels.width === size.width && pixels.height === size.height) return pixels;
  const { left, top, width, height } = middleOf(size, pixels);
  const rgb = new Uint8Array(size.width * size.height * 3);
  for (let y = 0; y < height; y++) {
    const row = pixels.rgb.subarray(y * width * 3, (y + 1) * width * 3);
    rgb.set(row, ((top + y) * size.width + left) * 3);
  }
  return { ...size, rgb };
}

/** Puts each pixel's brightness (ITU-R 601) in the place of its red. */
function makeGrey({ rgb }: Pixels): void {
  for (let red = 0; red < rgb.length; red += 3)
    rgb[red] = 0.299 * at(rgb, red) + 0.587 * at(rgb, red + 1) + 0.114 * at(rgb, red + 2) + 0.5;
}

function tensorOfPixels(pixels: Pixels, size: Size, preparation: Preparation): Tensor {
  const { input: name, dtype, channels_last: isLast, scale, mean, std } = preparation;
  const colours = { rgb: [0, 1, 2], bgr: [2, 1, 0], grey: [0] }[preparation.channels];
  if (preparation.channels === 'grey') makeGrey(pixels);
  const [area, count] = [size.width * size.height, colours.length];
  const values = new DTYPES[dtype].array(area * count);
  const [channelStep, pixelStep] = isLast ? [1, count] : [area, 1];
  const { rgb, width, height } = pixels;
  colours.forEach((colour, channel) => {
    const table = Float32Array.from({ length: 256 }, (_, byte) => {
      const value = (byte * scale - at(mean, channel)) / at(std, channel);
      return dtype === 'float16' ? halfFromFloat(value) : value;
    });
    for (let y = 0, from = colour; y < height; y++) {
      let to = channel * channelStep + y * size.width * pixelStep;
      for (let x = 0; x < width; x++, from += 3, to += pixelStep)
        values[to] = table[rgb[from] ?? 0] ?? 0;
    }
  });
  const shape = isLast ? [1, size.height, size.width, count] : [1, count, size.height, size.width];
  return { name, dtype, shape, data: bytesOf(values) };
}

/** 1 over the picture, and 0 over its padding. */
function maskOf(picture: Size, padded: Size, mask: NonNullable<Preparation['mask']>): Tensor {
  const { width, height } = mask.size ?? padded;
  const values = new BigInt64Array(width * height);
  const columns = Math.ceil((picture.width * width) / padded.width);
  for (let y = 0; y * padded.height < picture.height * height; y++)
    values.fill(1n, y * width, y * width + columns);
  return { name: mask.input, dtype: 'int64', shape: [1, height, width], data: bytesOf(values) };
}

export interface PreparedPicture {
  /** Of the upright picture, before it was resized. */
  readonly size: Size;
  readonly tensors: readonly Tensor[];
}

export async function preparePicture(request: {
  readonly source: PictureSource;
  readonly preparation: Preparation;
}): Promise<PreparedPicture> {
  const { preparation } = request;
  const { resize, filter, crop, pad, mask } = preparation;
  const picture = await openPicture(request.source);
  const resized = resizedSize(picture, resize);
  const middle = crop && middleOf(resized, crop, preparation.rounds_crop ? roundToEven : undefined);
  const kept = await resizePicture(picture, resized, filter, middle);
  const pixels = crop ? withBlackBorder(kept, crop) : kept;
  const padded = pad ?? pixels;
  if (pixels.width > padded.width || pixels.height > padded.height) {
    const message = `For this model the picture would have ${pixels.width} × ${pixels.height} pixels; it takes at most ${padded.width} × ${padded.height}.`;
    throw new StagecoachError('media_too_large', message, 'Shrink or crop the picture.');
  }
  const tensors = [tensorOfPixels(pixels, padded, preparation)];
  if (mask) tensors.push(maskOf(pixels, padded, mask));
  return { size: { width: picture.width, height: picture.height }, tensors };
}
