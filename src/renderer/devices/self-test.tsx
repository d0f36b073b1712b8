import { useEffect, useState, type ReactNode } from 'react';
import { create } from 'zustand';
import {
  describeRealSize,
  formatRate,
  type DeviceInfo,
  type DoctorCheck,
  type DoctorReport,
} from '../../shared/devices.ts';
import { formatSize } from '../../shared/sizes.ts';
import type { ModelSummary } from '../../shared/status.ts';
import { ignore } from '../../shared/waiting.ts';
import { call } from '../host/bridge.ts';
import { useJob } from '../host/jobs.ts';
import { CodeBlock, CopyButton } from '../parts/copy.tsx';
import { DeviceBadge } from '../parts/figures.tsx';
import { saveFile } from '../parts/files.ts';
import { Card } from '../parts/layout.tsx';
import { Table, type Column } from '../parts/table.tsx';
import { ErrorNotice, TaskReport } from '../parts/task-report.tsx';
import { formatDuration, formatFraction, listOps, shortProvider } from '../parts/words.ts';

type Row = DoctorCheck & { readonly device: DeviceInfo };

const useChoice = create<{ model?: string }>(() => ({}));

function measure(
  title: string,
  pick: (row: Row) => number | null,
  format: (value: number) => string,
): Column<Row> {
  return {
    title,
    isNumber: true,
    cell(row) {
      const value = pick(row);
      return value === null ? '–' : format(value);
    },
  };
}

const DEVICE: Column<Row> = {
  title: 'Device',
  cell: ({ device }) => (
    <>
      <DeviceBadge device={device.type} />{' '}
      {device.type === 'cpu' && device.ep === 'cpu'
        ? device.name
        : `${device.name} (${shortProvider(device.provider)})`}
    </>
  ),
};

const TESTS = { graph: 'Graph', decoder: 'Decoder', layer: 'Real-size layer' };

function testOf({ model, stage }: Row): string {
  return model === 'stored' ? stage : TESTS[model];
}

const TEST: Column<Row> = { title: 'Test', cell: testOf };

const SPEEDS: readonly Column<Row>[] = [
  DEVICE,
  TEST,
  measure(
    'Context',
    (row) => row.context,
    (tokens) => tokens.toLocaleString('en'),
  ),
  measure('Load', (row) => row.load_ms, formatMs),
  measure('Prefill', (row) => row.prefill_tokens_per_s, formatRate),
  measure('Decode', (row) => row.decode_tokens_per_s, formatRate),
];

function formatMs(ms: number): string {
  return formatDuration(ms / 1000);
}

const COLUMNS: readonly Column<Row>[] = [
  DEVICE,
  TEST,
  { title: 'Kernels', cell: ({ kernels }) => kernels ?? '–' },
  {
    title: 'Result',
    cell: ({ passed, tested, fallback_ops: ops }) => (
      <>
        {tested ? (
          <span className={passed ? 'dot good' : 'dot bad'}>{passed ? 'Passed' : 'Refused'}</span>
        ) : (
          <span className="dot">Not tested</span>
        )}
        {listOps(ops) && (
          <p className="small warning operators" title={listOps(ops)}>
            Fell back: {listOps(ops, 2)}
          </p>
        )}
      </>
    ),
  },
  measure('By nodes', (row) => row.fraction_on_target, formatFraction),
  measure('By weight', (row) => row.weight_fraction_on_target, formatFraction),
  measure(
    'Error',
    (row) => row.error,
    (error) => (error > 0 && error < 1e-4 ? '< 0.01%' : `${Number((error * 100).toPrecision(2))}%`),
  ),
  measure('A run', (row) => row.run_ms, formatMs),
  measure('Peak RSS', (row) => row.peak_rss_bytes, formatSize),
];

function describeOutcome({ device, tested, refusal }: Row): string {
  if (tested) return `${device.name} failed a test`;
  return refusal?.code === 'budget_exceeds_device'
    ? `No memory was free to test ${device.name}`
    : `${device.name} was not tested`;
}

function Report({ report }: { report: DoctorReport }): ReactNode {
  const rows = report.devices.flatMap((device) =>
    [...device.checks, ...device.real_size].map((check) => ({ ...check, device })),
  );
  const timed = rows.filter((row) => row.model !== 'decoder' && row.decode_tokens_per_s !== null);
  return (
    <>
      {timed.length > 0 && (
        <>
          <Table columns={SPEEDS} rows={timed} whenEmpty="" />
          <p className="small muted">
            Prefill reads the prompt, and decode writes the answer. {describeRealSize(report)}
          </p>
        </>
      )}
      <Table columns={COLUMNS} rows={rows} whenEmpty="No device could be tested." />
      {rows.map(
        (row, index) =>
          row.refusal && (
            <ErrorNotice
              key={index}
              headline={`${describeOutcome(row)}: ${testOf(row)}`}
              error={row.refusal}
            />
          ),
      )}
      <p className="small muted">
        Stagecoach {report.version} · ONNX Runtime {report.onnxruntime ?? 'unknown'} · Node{' '}
        {report.node} · {report.system}
      </p>
      <details>
        <summary>The report as text</summary>
        <CodeBlock
          label="It holds no secrets, and names only the tested model"
          text={report.text}
        />
      </details>
    </>
  );
}

/** What `stagecoach doctor` does. */
export function SelfTest({ models }: { models: readonly ModelSummary[] }): ReactNode {
  const { model: chosen } = useChoice();
  const names = models.filter(({ base, borrowed }) => !base && !borrowed).map(({ name }) => name);
  const model = names.find((name) => name === chosen);
  const { state, start } = useJob({ command: 'doctor', model });
  const isRunning = state.phase === 'running';
  const [report, setReport] = useState<DoctorReport | null>(null);
  useEffect(() => {
    if (state.phase !== 'idle') return;
    const left = new AbortController();
    call('doctor_report', {}, { signal: left.signal }).then(setReport, ignore);
    return () => {
      left.abort();
      setReport(null);
    };
  }, [state.phase]);
  const save = (text: string): void =>
    saveFile('stagecoach-doctor.txt', new Blob([`${text}\n`], { type: 'text/plain' }));
  const actions = (
    <>
      {names.length > 0 && (
        <select
          aria-label="What to time"
          value={model ?? ''}
          disabled={isRunning}
          onChange={({ target }) => useChoice.setState({ model: target.value })}
        >
          <option value="">A made-up layer</option>
          {names.map((name) => (
            <option key={name} value={name}>
              {name}
            </option>
          ))}
        </select>
      )}
      <button className="primary" disabled={isRunning} onClick={start}>
        Run the self-test
      </button>
    </>
  );
  return (
    <Card title="Self-test" actions={actions}>
      {report ? (
        <>
          <Report report={report} />
          <div className="row">
            <CopyButton label="Copy the report" text={report.text} />
            <button onClick={() => save(report.text)}>Save the report</button>
          </div>
        </>
      ) : (
        <p className="muted">
          Compares each device’s numbers with the CPU’s, and times it on a layer of real size or on
          one of your models. Add the report to any bug report.
        </p>
      )}
      <TaskReport state={state} doing="Testing" />
    </Card>
  );
}
