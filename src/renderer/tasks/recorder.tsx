import { useEffect, useState, type ReactNode } from 'react';
import { StagecoachError } from '../../shared/errors.ts';
import { onAbort } from '../../shared/waiting.ts';
import { desktop } from '../host/bridge.ts';
import { useWarningBeforeLeaving } from '../host/leaving.ts';
import { useTask } from '../host/task.ts';
import { OnceButton } from '../parts/button.tsx';
import { Icon } from '../parts/icon.tsx';
import { TaskReport } from '../parts/task-report.tsx';
import { formatClock } from '../parts/words.ts';

function microphoneError(message: string, remedy: string): StagecoachError {
  return new StagecoachError('invalid_request', message, remedy);
}

async function openMicrophone(): Promise<MediaStream> {
  if (!isSecureContext)
    throw microphoneError(
      'A browser gives no microphone to a page that comes from another PC over plain HTTP.',
      'Open the page on the PC that runs Stagecoach, or drop a recording.',
    );
  try {
    return await navigator.mediaDevices.getUserMedia({ audio: true });
  } catch (error) {
    const name = error instanceof DOMException ? error.name : '';
    if (name === 'NotFoundError')
      throw microphoneError('This PC has no microphone.', 'Plug one in, or drop a recording.');
    const where = desktop ? 'in the system’s privacy settings' : 'beside the browser’s address bar';
    throw name === 'NotAllowedError'
      ? microphoneError('The microphone may not be used.', `Allow it ${where}.`)
      : microphoneError('The microphone can’t be opened.', 'Close the program that is using it.');
  }
}

/** Records until `stop` aborts or the microphone goes. Gives nothing if no sound came by then. */
async function record(stop: AbortSignal, onStart: () => void): Promise<File | undefined> {
  const stream = await openMicrophone();
  try {
    if (stop.aborted) return undefined;
    const recorder = new MediaRecorder(stream);
    const recorded = new Promise<BlobEvent>((resolve) => (recorder.ondataavailable = resolve));
    recorder.start();
    onStart();
    onAbort(stop, () => recorder.stop());
    const { data } = await recorded;
    const extension = /ogg|mp4/.exec(data.type)?.[0] ?? 'webm';
    return data.size ? new File([data], `recording.${extension}`, { type: data.type }) : undefined;
  } finally {
    for (const track of stream.getTracks()) track.stop();
  }
}

function Elapsed(): ReactNode {
  const [seconds, setSeconds] = useState(0);
  useEffect(() => {
    const startMs = performance.now();
    const timer = setInterval(() => setSeconds((performance.now() - startMs) / 1000), 250);
    return () => clearInterval(timer);
  }, []);
  return (
    <span className="dot bad" role="timer">
      Recording {formatClock(seconds)}
    </span>
  );
}

/** A button that records. Leaving the screen ends the recording as Stop does, so nothing is lost. */
export function Recorder({ onRecorded }: { onRecorded: (file: File) => void }): ReactNode {
  const { state, start } = useTask();
  const [stopping, setStopping] = useState<AbortController>();
  const [isHearing, setHearing] = useState(false);
  useEffect(() => () => stopping?.abort(), [stopping]);
  useWarningBeforeLeaving(isHearing);
  const begin = (): void => {
    const controller = new AbortController();
    setStopping(controller);
    start(async () => {
      try {
        const file = await record(controller.signal, () => setHearing(true));
        if (file) onRecorded(file);
      } finally {
        setHearing(false);
        setStopping(undefined);
      }
    });
  };
  return (
    <>
      <OnceButton
        className={stopping && 'danger'}
        onClick={stopping ? () => stopping.abort() : begin}
      >
        <Icon name="microphone" />
        {stopping ? 'Stop recording' : 'Record'}
      </OnceButton>
      {isHearing && <Elapsed />}
      <TaskReport state={state} />
    </>
  );
}
