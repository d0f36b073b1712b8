import { create } from 'zustand';
import type { Status } from '../../shared/status.ts';
import { call } from '../host/bridge.ts';
import { runTask, type TaskState } from '../host/task.ts';
import { drawLandscape } from '../trial/landscape.ts';
import {
  isGreyPicture,
  pictureInputOf,
  pixelsFor,
  pixelsOfGrey,
  tensorOfPixels,
} from '../trial/picture.ts';

interface SampleRun {
  readonly state: TaskState;
  readonly model?: string;
  readonly before?: ImageData;
  readonly after?: ImageData;
}

export const useSampleRun = create<SampleRun>(() => ({ state: { phase: 'idle' } }));

/** Adds and runs the sample, once for each home: an owner who removes it doesn't get it back. */
export function runSampleOnce({ id, models }: Status): void {
  const key = `started:${id}`;
  const isDue = models.length === 0 && localStorage.getItem(key) === null;
  localStorage.setItem(key, 'yes');
  if (!isDue) return;
  void runTask(
    async (options) => {
      const model = await call('add_sample', {}, options);
      const input = pictureInputOf(model);
      if (!input) return;
      const before = pixelsFor(input, drawLandscape());
      useSampleRun.setState({ model: model.name, before });
      const inputs = [tensorOfPixels(input.name, before)];
      const { outputs } = await call('run', { model: model.name, inputs }, options);
      useSampleRun.setState({ after: outputs.filter(isGreyPicture).map(pixelsOfGrey)[0] });
    },
    (state) => useSampleRun.setState({ state }),
  );
}
