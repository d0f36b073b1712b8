import { useEffect, useState, type ReactNode } from 'react';
import type { ModelSummary } from '../../shared/status.ts';
import type { TensorInfo } from '../../shared/tensor.ts';
import { call } from '../host/bridge.ts';
import { useTask, type TaskOptions } from '../host/task.ts';
import { usePlace } from '../navigation.ts';
import { Card } from '../parts/card.tsx';
import { FileButton } from '../parts/file-button.tsx';
import { TaskReport } from '../parts/task-report.tsx';
import { drawLandscape } from './landscape.ts';
import { isGreyPicture, pixelsFor, pixelsOfGrey, readPicture, tensorOfPixels } from './picture.ts';
import { Pixels } from './pixels.tsx';
import './trial.css';

interface Properties {
  readonly model: ModelSummary;
  readonly input: TensorInfo;
  /** Chooses between the whole graph and its stages. */
  readonly chooser: ReactNode;
}

export function PictureTrial({ model, input, chooser }: Properties): ReactNode {
  const { state, isRunning, start } = useTask();
  const [picture, setPicture] = useState(() => pixelsFor(input, drawLandscape()));
  const [result, setResult] = useState<ImageData>();
  const run = async (pixels: ImageData, options: TaskOptions): Promise<void> => {
    setPicture(pixels);
    setResult(undefined);
    const inputs = [tensorOfPixels(input.name, pixels)];
    const { outputs } = await call('run', { model: model.name, inputs }, options);
    setResult(outputs.filter(isGreyPicture).map(pixelsOfGrey)[0]);
  };
  const runShown = (): void => start((options) => run(picture, options));
  const runFile = ([file]: [File, ...File[]]): void =>
    start(async (options) => run(pixelsFor(input, await readPicture(file)), options));
  useEffect(() => {
    if (!usePlace.getState().isJustAdded) return;
    usePlace.setState({ isJustAdded: false });
    runShown();
  });
  return (
    <Card
      title="Try it"
      actions={
        <>
          {chooser}
          <FileButton
            label="Choose a picture…"
            picks="picture"
            disabled={isRunning}
            onPick={runFile}
          />
          <button className="primary" disabled={isRunning} onClick={runShown}>
            Run
          </button>
        </>
      }
    >
      <div className="pictures">
        <Pixels label="The picture that goes in" pixels={picture} />
        {result ? (
          <Pixels label="The result" pixels={result} />
        ) : (
          <div className="awaited">
            {isRunning ? (
              <TaskReport state={state} doing="Running" />
            ) : (
              <p className="muted">The result appears here.</p>
            )}
          </div>
        )}
      </div>
      <TaskReport state={state} />
    </Card>
  );
}
