import { useState, type ReactNode } from 'react';
import { generatesText, type ModelSummary } from '../../shared/status.ts';
import { CompletionTrial } from './completion-trial.tsx';
import { PictureTrial } from './picture-trial.tsx';
import { pictureInputOf } from './picture.ts';
import { TensorTrial } from './tensor-trial.tsx';
import { TextTrial } from './text-trial.tsx';

/** Tries a model on its page, in the way that suits its tasks and inputs, or one of its stages alone. */
export function Trial({ model }: { model: ModelSummary }): ReactNode {
  const [stageName, setStageName] = useState('');
  const stage = model.stages.find(({ name }) => name === stageName);
  const chooser = model.stages.length > 1 && (
    <select
      aria-label="What to run"
      value={stageName}
      onChange={({ target }) => setStageName(target.value)}
    >
      <option value="">All stages</option>
      {model.stages.map(({ name }) => (
        <option key={name} value={name}>
          Only {name}
        </option>
      ))}
    </select>
  );
  if (stage)
    return (
      <TensorTrial
        key={stage.name}
        name={`${model.name}.${stage.name}`}
        inputs={stage.inputs}
        chooser={chooser}
      />
    );
  if (generatesText(model)) return <CompletionTrial name={model.name} />;
  if (model.tasks.includes('feature-extraction')) return <TextTrial model={model} />;
  const picture = pictureInputOf(model);
  if (picture) return <PictureTrial model={model} input={picture} chooser={chooser} />;
  return <TensorTrial name={model.name} inputs={model.inputs} chooser={chooser} />;
}
