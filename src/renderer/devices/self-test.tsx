import type { ReactNode } from 'react';
import { create } from 'zustand';
import type { DeviceInfo, DoctorCheck, DoctorReport } from '../../shared/devices.ts';
import { formatSize } from '../../shared/sizes.ts';
import { call } from '../host/bridge.ts';
import { runTask, type TaskState } from '../host/task.ts';
import { CodeBlock, CopyButton } from '../parts/copy.tsx';
import { DeviceBadge } from '../parts/figures.tsx';
import { Card } from '../parts/layout.tsx';
import { Table, type Column } from '../parts/table.tsx';
import { ErrorNotice, TaskReport } from '../parts/task-report.tsx';
import { formatDuration, formatFraction, listOps, shortProvider } from '../parts/words.ts';

type Row = DoctorCheck & { readonly device: DeviceInfo };

const useSelfTest = create<{ state: TaskState; report?: DoctorReport }>(() => ({
  state: { phase: 'idle' },
}));

function runSelfTest(): void {
  useSelfTest.setState({ report: undefined });
  void runTask(
    async (options) => useSelfTest.setState({ report: await call('doctor', {}, options) }),
    (state) => useSelfTest.setState({ state }),
  );
}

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

const COLUMNS: readonly Column<Row>[] = [
  {
    title: 'Device',
    cell: ({ device }) => (
      <>
        <DeviceBadge device={device.type} />{' '}
        {device.type === 'cpu' && device.ep === 'cpu'
          ? device.name
          : `${device.name} (${shortProvider(device.provider)})`}
      </>
    ),
  },
  { title: 'Test', cell: ({ model }) => (model === 'graph' ? 'Graph' : 'Decoder') },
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
  measure(
    'A run',
    (row) => row.run_ms,
    (ms) => formatDuration(ms / 1000),
  ),
  measure('Peak RSS', (row) => row.peak_rss_bytes, formatSize),
];

function Report({ report }: { report: DoctorReport }): ReactNode {
  const rows = report.devices.flatMap((device) =>
    device.checks.map((check) => ({ ...check, device })),
  );
  return (
    <>
      <Table columns={COLUMNS} rows={rows} whenEmpty="No device could be tested." />
      {rows.map(
        ({ refusal, tested, device, model }, index) =>
          refusal && (
            <ErrorNotice
              key={index}
              headline={
                tested
                  ? `${device.name} failed the ${model} test`
                  : `No memory was free to test ${device.name} with the ${model}`
              }
              error={refusal}
            />
          ),
      )}
      <p className="small muted">
        Stagecoach {report.version} · ONNX Runtime {report.onnxruntime ?? 'unknown'} · Node{' '}
        {report.node} · {report.system}
      </p>
      <details>
        <summary>The report as text</summary>
        <CodeBlock label="It holds no secrets, and no model’s name" text={report.text} />
      </details>
    </>
  );
}

/** What `stagecoach doctor` does. */
export function SelfTest(): ReactNode {
  const { state, report } = useSelfTest();
  const actions = (
    <>
      {report && <CopyButton label="Copy the report" text={report.text} />}
      <button className="primary" disabled={state.phase === 'running'} onClick={runSelfTest}>
        Run the self-test
      </button>
    </>
  );
  return (
    <Card title="Self-test" actions={actions}>
      {report ? (
        <Report report={report} />
      ) : (
        <p className="muted">
          Puts a small graph and a small decoder on each device, and compares its numbers with the
          CPU’s. Add the report to any bug report.
        </p>
      )}
      <TaskReport state={state} doing="Testing" />
    </Card>
  );
}
