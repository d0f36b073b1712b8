import { useEffect, useMemo, useState, type ReactNode } from 'react';
import type { ModelSummary } from '../../shared/status.ts';
import { fileStemFor } from '../../shared/tensor-saving.ts';
import type { Tensor } from '../../shared/tensor.ts';
import { call } from '../host/bridge.ts';
import { useTask, type TaskOptions } from '../host/task.ts';
import { usePlace } from '../navigation.ts';
import { useDropTarget, usePastedFiles } from '../parts/drop.tsx';
import { saveFile } from '../parts/files.ts';
import { FileButton } from '../parts/inputs.tsx';
import { Card } from '../parts/layout.tsx';
import { Pixels } from '../parts/pixels.tsx';
import { TaskReport } from '../parts/task-report.tsx';
import { Output } from './output.tsx';
import {
  drawLandscape,
  pixelsOf,
  pixelsOfGrey,
  pngOf,
  readPicture,
  tensorOfPixels,
} from './sample.ts';
import './trial.css';

interface Properties {
  readonly model: ModelSummary;
  /** Chooses between the whole graph and its stages. */
  readonly chooser: ReactNode;
}

const sizeOf = ({ width, height }: { width: number; height: number }): string =>
  `${width} × ${height}`;

export function SampleTrial({ model, chooser }: Properties): ReactNode {
  const { state, isRunning, start } = useTask();
  const [picture, setPicture] = useState(() => pixelsOf(drawLandscape()));
  const [scaledFrom, setScaledFrom] = useState<string>();
  const [outputs, setOutputs] = useState<readonly Tensor[]>([]);
  const result = useMemo(() => outputs.map(pixelsOfGrey)[0], [outputs]);
  const run = async (pixels: ImageData, options: TaskOptions): Promise<void> => {
    setPicture(pixels);
    setOutputs([]);
    const inputs = [tensorOfPixels(pixels)];
    setOutputs((await call('run', { model: model.name, inputs }, options)).outputs);
  };
  const runShown = (): void => start((options) => run(picture, options));
  const runFile = ([file]: [File, ...File[]]): void =>
    start(async (options) => {
      const chosen = await readPicture(file);
      const pixels = pixelsOf(chosen);
      setScaledFrom(sizeOf(chosen) === sizeOf(pixels) ? undefined : sizeOf(chosen));
      await run(pixels, options);
    });
  usePastedFiles(runFile);
  useDropTarget({
    title: `Drop on ${model.name}`,
    hint: 'It finds the edges in a picture.',
    onDrop({ loose: [file] }) {
      if (file) runFile([file]);
      return file !== undefined;
    },
  });
  const savePicture = async (pixels: ImageData): Promise<void> =>
    saveFile(`${fileStemFor(model.name)}.png`, await pngOf(pixels));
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
          {result && <button onClick={() => void savePicture(result)}>Save the result</button>}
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
      {scaledFrom && (
        <p className="small muted">
          Your picture of {scaledFrom} pixels goes in at {sizeOf(picture)}.
        </p>
      )}
      <TaskReport state={state} />
      {outputs.length > 0 && (
        <details>
          <summary>The values of {outputs.map(({ name }) => name).join(', ')}</summary>
          <div className="stack outputs">
            {outputs.map((output) => (
              <Output key={output.name} tensor={output} />
            ))}
          </div>
        </details>
      )}
    </Card>
  );
}
