import type { ReactNode } from 'react';
import { nameOfLanguage } from '../../shared/languages.ts';
import { srtOf, vttOf } from '../../shared/subtitles.ts';
import type { Transcript } from '../../shared/tasks.ts';
import { OnceButton } from '../parts/button.tsx';
import { CopyButton } from '../parts/copy.tsx';
import { saveFile, useSource, withoutExtension } from '../parts/files.ts';
import { Switch } from '../parts/inputs.tsx';
import { formatClock } from '../parts/words.ts';
import { FilePlace } from './file-place.tsx';
import { RunReport, SelectField, type FormProperties } from './form-parts.tsx';
import { useChoice } from './parameters.ts';
import { Recorder } from './recorder.tsx';
import { startRun, useRun } from './runs.ts';

const nameOf = (code: string): string =>
  nameOfLanguage(code).replace(/^./, (first) => first.toUpperCase());

function Choices({ model }: FormProperties): ReactNode {
  const [language, output] = [useChoice(model, 'language'), useChoice(model, 'output')];
  const [timestamps, setTimestamps] = useChoice(model, 'timestamps');
  const languages = model.task?.languages
    ?.map((code) => [code, nameOf(code)] as const)
    .sort(([, a], [, b]) => a.localeCompare(b));
  return (
    <>
      {languages && (
        <>
          <SelectField
            label="Spoken language"
            typed={language}
            options={[['', 'Detect it'], ...languages]}
          />
          <SelectField
            label="Write it"
            typed={output}
            options={[
              ['transcribe', 'As it was spoken'],
              ['translate', 'Translated into English'],
            ]}
          />
        </>
      )}
      <label className="row beside-fields">
        <Switch
          label="Timestamps"
          isOn={timestamps === 'on'}
          onChange={(isOn) => setTimestamps(isOn ? 'on' : 'off')}
        />
        Timestamps
      </label>
    </>
  );
}

interface TextProperties {
  readonly transcript: Transcript;
  /** Of the files that are saved. */
  readonly stem: string;
  readonly onSeek: (seconds: number) => void;
}

function TranscriptText({ transcript, stem, onSeek }: TextProperties): ReactNode {
  const { chunks, language } = transcript;
  const text = transcript.text.trim();
  if (text === '') return <p className="muted">No speech was heard.</p>;
  const saver = (extension: string, contentOf: () => string): ReactNode => (
    <OnceButton
      className="quiet small"
      onClick={() => saveFile(`${stem}.${extension}`, new Blob([contentOf()]))}
    >
      Save as .{extension}
    </OnceButton>
  );
  return (
    <div className="output stack tight">
      <div className="row wrap">
        <strong className="grow heading">
          {language ? `Spoken in ${nameOf(language)}` : 'Transcript'}
        </strong>
        <CopyButton className="quiet small" text={text} />
        {saver('txt', () => `${text}\n`)}
        {chunks && saver('srt', () => srtOf(chunks))}
        {chunks && saver('vtt', () => vttOf(chunks))}
      </div>
      <div className="transcript" role="group" aria-label="The transcript" tabIndex={0}>
        {chunks?.map(({ text, timestamp: [start] }, index) => (
          <p key={index} className="row">
            {/* An hour has hundreds of these, which Tab must not have to pass. */}
            <button
              className="quiet small"
              title="Play from here"
              tabIndex={-1}
              onClick={() => onSeek(start)}
            >
              {formatClock(start)}
            </button>
            <span dir="auto">{text.trim()}</span>
          </p>
        )) ?? <p dir="auto">{text}</p>}
      </div>
    </div>
  );
}

function Recording({ model, file }: FormProperties & { file: File }): ReactNode {
  const [transcript] = useRun<'automatic-speech-recognition'>(model).results;
  const playerRef = useSource<HTMLAudioElement>(file);
  const seek = (seconds: number): void => {
    if (!playerRef.current) return;
    playerRef.current.currentTime = seconds;
    // The player itself shows that it can't play a format.
    playerRef.current.play().catch(() => undefined);
  };
  return (
    <>
      <div className="row wrap">
        <audio ref={playerRef} controls aria-label={file.name} />
        <span className="muted clipped">{file.name}</span>
      </div>
      <RunReport model={model} doing="Transcribing" />
      {transcript && (
        <TranscriptText transcript={transcript} stem={withoutExtension(file.name)} onSeek={seek} />
      )}
    </>
  );
}

export function TranscriptionForm({ model }: FormProperties): ReactNode {
  const { inputs, state } = useRun<'automatic-speech-recognition'>(model);
  const [file] = inputs;
  return (
    <>
      <FilePlace model={model} noun="recording" picks="sounds">
        <Recorder onRecorded={(recorded) => startRun(model, [recorded])} />
      </FilePlace>
      <div className="row wrap bottom">
        <Choices model={model} />
        {file && (
          <OnceButton isBusy={state.phase === 'running'} onClick={() => startRun(model, [file])}>
            Transcribe again
          </OnceButton>
        )}
      </div>
      {file && <Recording model={model} file={file} />}
    </>
  );
}
