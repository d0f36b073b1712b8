import { useRef, type ReactNode } from 'react';
import {
  DEFAULT_QDQ_TOLERANCE,
  describeQdq,
  type QdqFormat,
  type QdqReport,
} from '../../shared/qdq.ts';
import type { ModelSummary } from '../../shared/status.ts';
import { sourcesOf } from '../batches/starts.ts';
import { call } from '../host/bridge.ts';
import { useJob } from '../host/jobs.ts';
import { pickedByChooser, type Picked } from '../host/picked.ts';
import { useTask } from '../host/task.ts';
import { goTo } from '../navigation.ts';
import { useDropTarget } from '../parts/drop.tsx';
import { Icon } from '../parts/icon.tsx';
import { FileButton } from '../parts/inputs.tsx';
import { Card, Option } from '../parts/layout.tsx';
import { ErrorNotice, TaskReport } from '../parts/task-report.tsx';
import { useTyped } from '../parts/typed.ts';
import { fractionOf } from '../stages/pins.tsx';

const FORMATS: Record<QdqFormat | 'auto', string> = {
  auto: 'Automatic',
  a8w8: 'A8W8',
  a16w8: 'A16W8',
  xint8: 'XINT8',
};

const EXAMPLES = {
  picture: 'pictures',
  sound: 'recordings',
  text: 'texts, as the lines of a .txt or .jsonl file',
  tensors: 'inputs, as .npy, .npz, .pb or .json files',
};

function Report({ report }: { report: QdqReport }): ReactNode {
  return (
    <div className="stack tight" role="status">
      <div className="row wrap">
        <strong className="grow">Added {report.name}</strong>
        <button onClick={() => goTo({ screen: 'models', model: report.name })}>
          Open the copy
        </button>
      </div>
      {describeQdq(report).map((sentence) => (
        <p key={sentence} className="muted">
          {sentence}
        </p>
      ))}
      {report.npus.map(
        ({ refusal, device_name: name, stage }) =>
          refusal && (
            <ErrorNotice
              key={`${name} ${stage}`}
              headline={`The copy’s “${stage}” can’t run on ${name}`}
              error={refusal}
            />
          ),
      )}
    </div>
  );
}

/** Makes a quantised copy of a graph from the examples that are dropped on it or chosen. */
export function QuantizeCard({ model }: { model: ModelSummary }): ReactNode {
  const { name, task, qdq_report: report } = model;
  const [format, setFormat] = useTyped(`${name}/qdq-format`, 'auto');
  const [percent, setPercent] = useTyped(`${name}/qdq-tolerance`);
  const sending = useTask();
  const job = useJob({ command: 'quantize', model: name, examples: [] });
  const state =
    sending.state.phase === 'idle' || job.state.phase === 'running' ? job.state : sending.state;
  const isBusy = state.phase === 'running';
  const quantize = ({ entries }: Picked): boolean => {
    if (isBusy) return true;
    sending.start(async (options) => {
      const tolerance = fractionOf(percent);
      const chosen = format === 'auto' ? undefined : (format as QdqFormat);
      const examples = await sourcesOf(entries, options);
      await call('job_start', {
        command: 'quantize',
        model: name,
        examples,
        format: chosen,
        tolerance,
      });
    });
    return true;
  };
  const place = useRef<HTMLDivElement>(null);
  const hint = isBusy
    ? 'It is being quantised already.'
    : 'They are the examples for a quantised copy.';
  useDropTarget(
    { title: `Drop to quantise ${name}`, hint, takesAll: true, onDrop: quantize },
    place,
  );
  const choose = (files: readonly File[]): void => void quantize(pickedByChooser(files));
  return (
    <div ref={place}>
      <Card title="Quantise for an NPU">
        <p className="muted">
          Some NPUs compute only on integers. From your examples, Stagecoach makes a copy for them,
          and says how far its results differ. This model stays as it is, and the examples stay on
          this PC.
        </p>
        <Option title="Format" help="Automatic takes what suits the graph and this PC’s NPU.">
          <select
            aria-label="Format"
            value={format}
            onChange={({ target }) => setFormat(target.value)}
          >
            {Object.entries(FORMATS).map(([value, label]) => (
              <option key={value} value={value}>
                {label}
              </option>
            ))}
          </select>
        </Option>
        <Option title="Tolerance" help="A copy whose results differ by more is not added.">
          <input
            size={7}
            inputMode="decimal"
            aria-label="Tolerance, in percent"
            placeholder={String(100 * DEFAULT_QDQ_TOLERANCE)}
            value={percent}
            onChange={({ target }) => setPercent(target.value)}
          />
          %
        </Option>
        <div className="drop-hint file-place row wrap">
          <Icon name="drop" />
          <p className="muted">Drop about 100 typical {EXAMPLES[task?.takes ?? 'tensors']}</p>
          <FileButton label="Choose examples…" picks="files" disabled={isBusy} onPick={choose} />
          <FileButton
            label="Choose their folder…"
            picks="folder"
            disabled={isBusy}
            onPick={choose}
          />
        </div>
        <TaskReport state={state} doing="Starting" />
        {state.phase === 'idle' && report && <Report report={report} />}
      </Card>
    </div>
  );
}
