import type { Box } from '../../../../shared/tasks.ts';
import { openPicture, type PictureSource } from './decode.ts';
import type { Pixels, Region, Size } from './resample.ts';

/** One call gives crops until they have this many pixels, so that many large ones are never held at once. */
const PIXELS_AT_ONCE = 32_000_000;

export type Crop = Pixels & Region;

/** What lies inside the picture of a box, and at least one pixel. */
function regionOf(box: Box, { width, height }: Size): Region {
  const within = (value: number, least: number, most: number): number =>
    Math.min(Math.max(value, least), most);
  const [left, top] = [within(box.xmin, 0, width - 1), within(box.ymin, 0, height - 1)];
  const [right, bottom] = [within(box.xmax, left + 1, width), within(box.ymax, top + 1, height)];
  return { left, top, width: right - left, height: bottom - top };
}

/** Cuts out the first boxes: at least one, and all unless they are large. */
export async function cropPicture(request: {
  readonly source: PictureSource;
  readonly boxes: readonly Box[];
}): Promise<Crop[]> {
  const whole = await (await openPicture(request.source)).pixels();
  const crops: Crop[] = [];
  let total = 0;
  for (const box of request.boxes) {
    const region = regionOf(box, whole);
    total += region.width * region.height;
    if (total > PIXELS_AT_ONCE && crops.length > 0) break;
    const rowBytes = region.width * 3;
    const rgb = new Uint8Array(rowBytes * region.height);
    for (let y = 0; y < region.height; y++) {
      const start = ((region.top + y) * whole.width + region.left) * 3;
      rgb.set(whole.rgb.subarray(start, start + rowBytes), y * rowBytes);
    }
    crops.push({ ...region, rgb });
  }
  return crops;
}
