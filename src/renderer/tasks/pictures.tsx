import { useState, type ReactNode } from 'react';
import type { Detection } from '../../shared/tasks.ts';
import { OnceButton } from '../parts/button.tsx';
import { percentOf } from '../parts/figures.tsx';
import { useObjectUrl } from '../parts/files.ts';
import { FilePlace } from './file-place.tsx';
import {
  formatScore,
  listLabels,
  RunReport,
  Scores,
  SelectField,
  toneOf,
  type FormProperties,
} from './form-parts.tsx';
import { useChoice } from './parameters.ts';
import { startRun, useRun } from './runs.ts';

const THRESHOLDS = ['0.1', '0.3', '0.5', '0.7', '0.9'];

interface PictureProperties {
  readonly file: File;
  readonly found?: readonly Detection[];
  /** The index of the thing that is pointed at in the list. */
  readonly pointed?: number;
}

function Picture({ file, found = [], pointed }: PictureProperties): ReactNode {
  const url = useObjectUrl(file);
  const [size, setSize] = useState<{ url?: string; width: number; height: number }>();
  const [brokenUrl, setBrokenUrl] = useState<string>();
  const labels = found.map(({ label }) => label);
  if (url === brokenUrl) return <p className="muted">{file.name}</p>;
  return (
    <figure className="picture">
      <div>
        <img
          src={url}
          alt={file.name}
          onLoad={({ currentTarget: { naturalWidth: width, naturalHeight: height } }) =>
            setSize({ url, width, height })
          }
          onError={() => setBrokenUrl(url)}
        />
        {size &&
          size.url === url &&
          found.map(({ label, box }, index) => {
            const across = (x: number): number => percentOf(Math.max(x, 0), size.width);
            const down = (y: number): number => percentOf(Math.max(y, 0), size.height);
            const sides = [
              down(box.ymin),
              100 - across(box.xmax),
              100 - down(box.ymax),
              across(box.xmin),
            ];
            return (
              <span
                key={index}
                className={`box ${toneOf(label, labels)}`}
                style={{ inset: sides.map((side) => `${side}%`).join(' ') }}
                hidden={pointed !== undefined && pointed !== index}
                aria-hidden
              >
                <span>
                  {index + 1} {label}
                </span>
              </span>
            );
          })}
      </div>
      <figcaption className="small muted clipped">{file.name}</figcaption>
    </figure>
  );
}

function PictureForm(
  properties: FormProperties & { choices?: ReactNode; children: ReactNode },
): ReactNode {
  const { model, choices, children } = properties;
  const { inputs, results, state } = useRun<'image-classification'>(model);
  const isUnanswered = inputs.length > 0 && results.length === 0 && state.phase !== 'running';
  return (
    <>
      <FilePlace model={model} noun="picture" picks="pictures">
        {isUnanswered && <OnceButton onClick={() => startRun(model, inputs)}>Try again</OnceButton>}
      </FilePlace>
      {choices}
      <RunReport model={model} doing="Looking at the picture" />
      {inputs.length > 0 && <div className="columns wide-first">{children}</div>}
    </>
  );
}

export function ImageClassificationForm({ model }: FormProperties): ReactNode {
  const { inputs, results } = useRun<'image-classification'>(model);
  return (
    <PictureForm model={model}>
      {inputs[0] && <Picture file={inputs[0]} />}
      <Scores title="Labels" labels={results[0] ?? []} />
    </PictureForm>
  );
}

export function DetectionForm({ model }: FormProperties): ReactNode {
  const { inputs, results } = useRun<'object-detection'>(model);
  const [pointed, setPointed] = useState<Detection>();
  const [found] = results;
  const labels = found?.map(({ label }) => label) ?? [];
  const shown = found?.findIndex((one) => one === pointed) ?? -1;
  const [threshold, setThreshold] = useChoice(model, 'threshold');
  const choose = (least: string): void => {
    setThreshold(least);
    if (inputs.length > 0) startRun(model, inputs);
  };
  const choices = (
    <div className="row">
      <SelectField
        label="Least score"
        typed={[threshold, choose]}
        options={THRESHOLDS.map((one) => [one, one])}
      />
    </div>
  );
  return (
    <PictureForm model={model} choices={choices}>
      {inputs[0] && (
        <Picture file={inputs[0]} found={found} pointed={shown < 0 ? undefined : shown} />
      )}
      {found?.length === 0 && <p className="muted">Nothing was found in this picture.</p>}
      {found && found.length > 0 && (
        <ol className="scores" aria-label="Things found" tabIndex={0}>
          {found.map((one, index) => (
            <li
              key={index}
              className={toneOf(one.label, labels)}
              onPointerEnter={() => setPointed(one)}
              onPointerLeave={() => setPointed(undefined)}
            >
              <span>
                <span className="badge">{index + 1}</span> {one.label}
              </span>{' '}
              <span className="score">{formatScore(one.score)}</span>
              {one.labels && (
                <span className="small muted inner">{listLabels(one.labels.slice(0, 3))}</span>
              )}
            </li>
          ))}
        </ol>
      )}
    </PictureForm>
  );
}
