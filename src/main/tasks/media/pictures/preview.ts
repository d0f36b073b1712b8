import type { MediaFile, Preview } from '../../../../shared/tasks.ts';
import { openPicture, resizePicture } from './decode.ts';

const LONGEST_SIDE = 1024;

/** A picture as the models see it, for the page to draw boxes on. Chromium doesn't turn a WebP file by its EXIF. */
export async function previewPicture({ file }: { readonly file: MediaFile }): Promise<Preview> {
  const picture = await openPicture(file);
  const { width, height } = picture;
  const scale = Math.min(LONGEST_SIDE / Math.max(width, height), 1);
  const size = { width: Math.ceil(width * scale), height: Math.ceil(height * scale) };
  return { width, height, pixels: await resizePicture(picture, size, 'bilinear') };
}
