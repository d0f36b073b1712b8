import type { Tensor } from '../../shared/tensor.ts';
import { mapAhead } from '../../shared/waiting.ts';
import type { Preparation } from '../models/tasks/pictures.ts';
import type { PictureSource } from './media/pictures/decode.ts';
import type { Size } from './media/pictures/resample.ts';
import type { TaskJob } from './task.ts';

/** One runs, one waits in the worker, and the others are being decoded. */
const PICTURES_AT_ONCE = 4;

/** Runs a graph on each picture. `read` gets its outputs, and the size that the upright picture had. */
export function runPictures<Result>(
  { media, signal, run }: Pick<TaskJob, 'media' | 'signal' | 'run'>,
  preparation: Preparation,
  sources: readonly PictureSource[],
  read: (outputs: readonly Tensor[], size: Size) => Result,
): Promise<Result[]> {
  return mapAhead(sources, PICTURES_AT_ONCE, async (source) => {
    const { tensors, size } = await media.run('preparePicture', { source, preparation }, signal);
    return read(await run(tensors), size);
  });
}
