import { useMemo, type ReactNode } from 'react';
import type { Speech } from '../../shared/tasks.ts';
import { fileStemFor } from '../../shared/tensor-saving.ts';
import { OnceButton } from '../parts/button.tsx';
import { saveFile, useSource } from '../parts/files.ts';
import { useTyped } from '../parts/typed.ts';
import { SelectField, TextField, TextForm, type FormProperties } from './form-parts.tsx';
import { useChoice } from './parameters.ts';
import { startRun, useRun } from './runs.ts';

const SPEEDS = ['0.5', '0.75', '1', '1.25', '1.5', '2'];

/** Coming back to the page must not play it again. */
const played = new WeakSet<Speech>();

function Player({ speech, name }: { speech: Speech; name: string }): ReactNode {
  const sound = useMemo(
    () => new Blob([speech.audio as BlobPart], { type: speech.content_type }),
    [speech],
  );
  const player = useSource<HTMLAudioElement>(sound);
  return (
    <div className="row wrap">
      <audio
        controls
        aria-label="The speech"
        ref={player}
        autoPlay={!played.has(speech)}
        onPlay={() => played.add(speech)}
      />
      <OnceButton onClick={() => saveFile(`${fileStemFor(name)}.wav`, sound)}>
        Save as .wav
      </OnceButton>
    </div>
  );
}

export function SpeechForm({ model }: FormProperties): ReactNode {
  const typed = useTyped(`${model.id}/text`, 'The coach leaves at dawn. Please be on time.');
  const [text] = typed;
  const [voice, speed] = [useChoice(model, 'voice'), useChoice(model, 'speed')];
  const [speech] = useRun<'text-to-speech'>(model).results;
  const voices = model.task?.voices ?? [];
  const choices = (
    <>
      {voices.length > 1 && (
        <SelectField
          label="Voice"
          typed={voice}
          options={[['', 'Default'], ...voices.map((name) => [name, name] as const)]}
        />
      )}
      <SelectField label="Speed" typed={speed} options={SPEEDS.map((one) => [one, `${one}×`])} />
    </>
  );
  const speak = text.trim() ? (): void => startRun(model, [text]) : undefined;
  return (
    <>
      <TextForm model={model} action="Speak" onRun={speak} choices={choices}>
        <TextField label="Text" typed={typed} />
      </TextForm>
      {speech && <Player speech={speech} name={model.name} />}
    </>
  );
}
