import fs from 'node:fs';
import type { Metadata, Sharp, SharpOptions } from 'sharp';
import { messageOf, StagecoachError } from '../../../../shared/errors.ts';
import { formatSize } from '../../../../shared/sizes.ts';
import type { MediaFile } from '../../../../shared/tasks.ts';
import {
  MAX_PICTURE_BYTES,
  MAX_PICTURE_PIXELS,
  MAX_PICTURE_SIDE,
  MAX_PREPARED_PIXELS,
} from '../limits.ts';
import { resample, type Filter, type Pixels, type Region, type Size } from './resample.ts';

const DECODERS = ['Jpeg', 'Png', 'Webp'].map((format) => `VipsForeignLoad${format}Buffer`);
const READABLE = 'JPEG, PNG or WebP';

/** How files begin. The others are what people most often take for a picture that we read. */
const SIGNATURE = /^(\xff\xd8\xff|\x89PNG|RIFF.{4}WEBP)/s;
const OTHER_KINDS = Object.entries({
  'an AVIF picture': /^.{4}ftypavi[fs]/s,
  'a HEIC picture': /^.{4}ftyp(he|m[is]f1)/s,
  'a video or a sound': /^(.{4}ftyp|RIFF|OggS|fLaC|ID3|.E\xdf\xa3)/s,
  'a GIF picture': /^GIF8/,
  'a TIFF picture or a raw photo': /^(II\*|MM.\*)/s,
  'a BMP picture': /^BM/,
  'a PDF document': /^%PDF/,
  'an SVG drawing': /^.{0,3}\s*<(.*<)?svg/s,
  'a web page': /^\s*<(!doctype html|html)/i,
});

/**
 * A large picture is first shrunk while it is decoded, to no less than this many times the size that
 * is wanted. The filter that follows hides how that was done.
 */
const SHRINK_MARGIN = 3;

let loading: Promise<(bytes: Uint8Array, options: SharpOptions) => Sharp> | undefined;

function library(): NonNullable<typeof loading> {
  return (loading ??= import('sharp').then(({ default: sharp }) => {
    sharp.block({ operation: ['VipsForeignLoad'] });
    sharp.unblock({ operation: DECODERS });
    // No picture comes twice, and the cores are the models'.
    sharp.cache(false);
    sharp.concurrency(1);
    return sharp;
  }));
}

function checkKind(bytes: Uint8Array): void {
  const start = Buffer.from(bytes.subarray(0, 1024)).toString('latin1');
  if (!SIGNATURE.test(start)) {
    const kind = OTHER_KINDS.find(([, signature]) => signature.test(start))?.[0];
    const fault = kind ? `is ${kind}, not ${READABLE}` : `is not a ${READABLE} picture`;
    const message = `The file ${bytes.length === 0 ? 'is empty' : fault}.`;
    throw new StagecoachError('media_unreadable', message, `Save the picture as ${READABLE}.`);
  }
}

function checkLength(bytes: number): void {
  if (bytes <= MAX_PICTURE_BYTES) return;
  const message = `The file has ${formatSize(bytes)}; the limit for a picture is ${formatSize(MAX_PICTURE_BYTES)}.`;
  throw new StagecoachError('media_too_large', message, 'Save it smaller.');
}

async function bytesOfFile(file: MediaFile): Promise<Uint8Array> {
  if (file instanceof Uint8Array) return file;
  const stats = await fs.promises.stat(file.path);
  if (!stats.isFile())
    throw new StagecoachError(
      'file_unreadable',
      `"${file.path}" is not a file.`,
      'Name a picture.',
    );
  checkLength(stats.size);
  return fs.promises.readFile(file.path);
}

function checkPixels({ width, height }: Size, limit: number, subject: string): void {
  if (width * height <= limit && Math.max(width, height) <= MAX_PICTURE_SIDE) return;
  const message = `${subject} ${width} × ${height} pixels; the limit is ${Math.floor(limit / 1e6)} megapixels, and ${MAX_PICTURE_SIDE} on a side.`;
  throw new StagecoachError('media_too_large', message, 'Shrink or crop the picture.');
}

function damaged(error: unknown): never {
  const message = `The picture is damaged or cut short (${messageOf(error).trim().split('\n')[0]}).`;
  throw new StagecoachError('media_unreadable', message, 'Copy or save it again.');
}

/** CMYK without a profile, as Pillow reads it: each ink takes its share of the light away. */
function rgbOfInks(cmyk: Uint8Array): Uint8Array {
  const rgb = new Uint8Array((cmyk.length / 4) * 3);
  for (let from = 0, to = 0; from < cmyk.length; from += 4) {
    const light = 1 - (cmyk[from + 3] ?? 0) / 255;
    for (let ink = from; ink < from + 3; ink++) rgb[to++] = (255 - (cmyk[ink] ?? 0)) * light + 0.5;
  }
  return rgb;
}

/** A picture's file, of which only the header has been read. Its size is that of the upright picture. */
export interface Picture extends Size {
  /** Decodes it in sRGB over white: at its own size, or smaller if that is far above `wanted`. */
  readonly pixels: (wanted?: Size) => Promise<Pixels>;
}

/** A file, or what a stage has cut out of one. */
export type PictureSource = MediaFile | Pixels;

export async function openPicture(source: PictureSource): Promise<Picture> {
  if ('rgb' in source)
    return { width: source.width, height: source.height, pixels: () => Promise.resolve(source) };
  const bytes = await bytesOfFile(source);
  checkLength(bytes.length);
  checkKind(bytes);
  const sharp = await library();
  const header: Metadata = await sharp(bytes, { limitInputPixels: false, failOn: 'error' })
    .metadata()
    .catch(damaged);
  const { width, height } = header.autoOrient;
  checkPixels({ width, height }, MAX_PICTURE_PIXELS, 'The picture has');
  const pixels = async (wanted: Size = { width, height }): Promise<Pixels> => {
    // Pillow ignores an RGB picture's colour profile, so models have learnt from the numbers as they are stored.
    const image = sharp(bytes, {
      autoOrient: true,
      failOn: 'error',
      ignoreIcc: header.space !== 'cmyk',
    });
    const shrink = Math.min(width / wanted.width, height / wanted.height) / SHRINK_MARGIN;
    if (shrink >= 2) {
      // libvips shrinks a JPEG by whole blocks of up to 8 pixels, and drops the rest of a side. An extract prevents that.
      if (width % 8 !== 0 || height % 8 !== 0) image.extract({ left: 0, top: 0, width, height });
      image.resize(Math.round(width / shrink), Math.round(height / shrink), { fit: 'fill' });
    }
    const isInks = header.space === 'cmyk' && !header.hasProfile;
    if (isInks) image.pipelineColourspace('cmyk').toColourspace('cmyk');
    else image.flatten({ background: 'white' }).toColourspace('srgb');
    const { data, info } = await image.raw().toBuffer({ resolveWithObject: true }).catch(damaged);
    return { width: info.width, height: info.height, rgb: isInks ? rgbOfInks(data) : data };
  };
  return { width, height, pixels };
}

/** Decodes a picture, and resizes it to `size` as Pillow would. Of the result, only `kept` is made. */
export async function resizePicture(
  picture: Picture,
  size: Size,
  filter: Filter,
  kept?: Region,
): Promise<Pixels> {
  checkPixels(kept ?? size, MAX_PREPARED_PIXELS, 'For this model the picture would have');
  // The nearest pixel must be one of the picture's own.
  const pixels = await picture.pixels(filter === 'nearest' ? undefined : size);
  return resample(pixels, size, filter, kept);
}

export async function decodePicture(request: {
  readonly bytes: Uint8Array;
  readonly size?: Size;
  readonly filter?: Filter;
}): Promise<Pixels> {
  const picture = await openPicture(request.bytes);
  return resizePicture(picture, request.size ?? picture, request.filter ?? 'bicubic');
}
