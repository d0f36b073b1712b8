// Scales a picture as a vision tower's processor does, and cuts it into patches.
import { StagecoachError } from '../../../../shared/errors.ts';
import type { Fit, Patching } from '../../../models/pictures.ts';
import { openPicture, resizePicture } from './decode.ts';
import type { Size } from './resample.ts';

/** Qwen's processor refuses a picture whose sides differ by more. */
const MOST_ASPECT = 200;

/** A picture's size in tokens. */
export interface Grid {
  readonly rows: number;
  readonly columns: number;
}

/** As Python rounds. */
function roundToEven(value: number): number {
  return value % 1 === 0.5 ? 2 * Math.round(value / 2) : Math.round(value);
}

/** `unit` is the side of a token in pixels. Only a fit that follows the picture's size heeds `mostTokens`. */
export function gridOf({ width, height }: Size, fit: Fit, unit: number, mostTokens: number): Grid {
  const each = (count: (pixels: number) => number): Grid => ({
    rows: count(height),
    columns: count(width),
  });
  const aspect = Math.max(width, height) / Math.min(width, height);
  if (fit.kind === 'square') return each(() => fit.side);
  if (fit.kind === 'fill') {
    const factor = Math.sqrt((fit.tokens * unit ** 2) / (width * height));
    const grid = each((pixels) => Math.floor((factor * pixels) / unit));
    if (grid.rows > 0 && grid.columns > 0) return grid;
    const length = Math.min(Math.floor(aspect), fit.tokens);
    return height < width ? { rows: 1, columns: length } : { rows: length, columns: 1 };
  }
  if (aspect > MOST_ASPECT) {
    const message = `The picture has ${width} × ${height} pixels; this model takes none that is over ${MOST_ASPECT} times as long as it is wide.`;
    throw new StagecoachError('media_too_large', message, 'Crop the picture.');
  }
  const most = Math.min(fit.most_pixels, mostTokens * unit ** 2);
  const least = Math.min(fit.least_pixels, most);
  const nearest = each((pixels) => roundToEven(pixels / unit));
  const area = nearest.rows * nearest.columns * unit ** 2;
  if (area > most) {
    const shrinking = Math.sqrt((width * height) / most);
    return each((pixels) => Math.max(1, Math.floor(pixels / shrinking / unit)));
  }
  const growth = Math.sqrt(least / (width * height));
  return area < least ? each((pixels) => Math.ceil((pixels * growth) / unit)) : nearest;
}

/** Reads only the file's header. */
export async function measurePicture(request: {
  readonly bytes: Uint8Array;
  readonly patching: Patching;
  readonly mostTokens: number;
}): Promise<Grid> {
  const { fit, patch, merge } = request.patching;
  return gridOf(await openPicture(request.bytes), fit, patch * merge, request.mostTokens);
}

/** The patches come token by token, each with its place in the picture. */
export async function cutPatches(request: {
  readonly bytes: Uint8Array;
  readonly patching: Patching;
  readonly grid: Grid;
}): Promise<{ patches: Float32Array; rows: Int32Array; columns: Int32Array }> {
  const { grid, patching } = request;
  const { patch, merge, scale, offset, channels_last: isInterleaved } = patching;
  const size = { width: grid.columns * merge * patch, height: grid.rows * merge * patch };
  const { rgb } = await resizePicture(await openPicture(request.bytes), size, patching.filter);
  const [perToken, area] = [merge ** 2, patch ** 2];
  const count = grid.rows * grid.columns * perToken;
  const patches = new Float32Array(count * 3 * area);
  const [rows, columns] = [new Int32Array(count), new Int32Array(count)];
  for (let index = 0; index < count; index++) {
    const [token, inToken] = [Math.floor(index / perToken), index % perToken];
    const row = Math.floor(token / grid.columns) * merge + Math.floor(inToken / merge);
    const column = (token % grid.columns) * merge + (inToken % merge);
    [rows[index], columns[index]] = [row, column];
    for (let channel = 0; channel < 3; channel++) {
      const [factor = 1, summand = 0] = [scale[channel], offset[channel]];
      let target = 3 * area * index + channel * (isInterleaved ? 1 : area);
      for (let y = row * patch; y < (row + 1) * patch; y++) {
        const first = 3 * (y * size.width + column * patch) + channel;
        for (let x = 0; x < patch; x++, target += isInterleaved ? 3 : 1)
          patches[target] = (rgb[first + 3 * x] ?? 0) * factor + summand;
      }
    }
  }
  return { patches, rows, columns };
}
