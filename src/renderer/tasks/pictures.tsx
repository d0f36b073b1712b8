import { useMemo, useState, type ReactNode } from 'react';
import type { Box, Detection, Preview } from '../../shared/tasks.ts';
import { OnceButton } from '../parts/button.tsx';
import { Pixels } from '../parts/pixels.tsx';
import { FilePlace } from './file-place.tsx';
import {
  formatScore,
  listAdded,
  RunReport,
  Scores,
  SelectField,
  toneOf,
  type FormProperties,
} from './form-parts.tsx';
import { useChoice } from './parameters.ts';
import { startRun, useRun } from './runs.ts';

const THRESHOLDS = ['0.1', '0.3', '0.5', '0.7', '0.9'];

interface PictureProperties extends FormProperties {
  readonly found?: readonly Detection[];
  /** The thing that is pointed at in the list. Its box is then shown alone. */
  readonly pointed?: Detection;
}

function imageOf({ width, height, rgb }: Preview['pixels']): ImageData {
  const image = new ImageData(width, height);
  const rgba = image.data.fill(255);
  rgb.forEach((value, index) => (rgba[index + Math.floor(index / 3)] = value));
  return image;
}

/** A box's distance from each of the picture's edges. A box may stick out. */
function insetOf({ xmin, ymin, xmax, ymax }: Box, { width, height }: Preview): string {
  return [ymin / height, 1 - xmax / width, 1 - ymax / height, xmin / width]
    .map((share) => `${Math.max(100 * share, 0)}%`)
    .join(' ');
}

function Picture({ model, found = [], pointed }: PictureProperties): ReactNode {
  const { inputs, preview } = useRun<'image-classification'>(model);
  const image = useMemo(() => preview && imageOf(preview.pixels), [preview]);
  const name = inputs[0]?.name ?? '';
  const labels = found.map(({ label }) => label);
  const boxed = pointed && found.includes(pointed) ? [pointed] : found;
  if (!preview || !image) return null;
  return (
    <figure className="picture">
      <div>
        <Pixels label={name} pixels={image} />
        {boxed.map((one) => (
          <span
            key={found.indexOf(one)}
            className={`box ${toneOf(one.label, labels)}`}
            style={{ inset: insetOf(one.box, preview) }}
            aria-hidden
          >
            <span>
              {found.indexOf(one) + 1} <span className="label">{one.label}</span>
            </span>
          </span>
        ))}
      </div>
      <figcaption className="small muted clipped">
        {name}, {preview.width} × {preview.height}
      </figcaption>
    </figure>
  );
}

function PictureForm(
  properties: FormProperties & { choices?: ReactNode; children: ReactNode },
): ReactNode {
  const { model, choices, children } = properties;
  const { inputs, results, state, preview } = useRun<'image-classification'>(model);
  const isUnanswered = preview && results.length === 0 && state.phase !== 'running';
  return (
    <>
      <FilePlace model={model} noun="picture" picks="pictures">
        {isUnanswered && <OnceButton onClick={() => startRun(model, inputs)}>Try again</OnceButton>}
      </FilePlace>
      {choices}
      <RunReport model={model} doing="Looking at the picture" />
      {preview && <div className="columns wide-first">{children}</div>}
    </>
  );
}

export function ImageClassificationForm({ model }: FormProperties): ReactNode {
  const { results } = useRun<'image-classification'>(model);
  return (
    <PictureForm model={model}>
      <Picture model={model} />
      <Scores title="Labels" labels={results[0] ?? []} />
    </PictureForm>
  );
}

export function DetectionForm({ model }: FormProperties): ReactNode {
  const { inputs, results } = useRun<'object-detection'>(model);
  const [pointed, setPointed] = useState<Detection>();
  const [found] = results;
  const labels = found?.map(({ label }) => label) ?? [];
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
      <Picture model={model} found={found} pointed={pointed} />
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
              {listAdded(one) && <span className="small muted inner">{listAdded(one)}</span>}
            </li>
          ))}
        </ol>
      )}
    </PictureForm>
  );
}
