import type { RunSite, RunTime } from '../stages/run-times.ts';

export interface RequestTime {
  readonly name: string;
  readonly status: string;
  readonly startMs: number;
  readonly endMs: number;
}

export interface Recording {
  readonly startMs: number;
  /** In the order of their answers. */
  readonly runs: RunTime[];
  readonly requests: RequestTime[];
  /** How many came after the recording was full. */
  dropped: number;
}

interface Lane {
  readonly pid: number;
  readonly tid: number;
  busyUntilMs: number;
}

const THIS_HOST = 1;

function label(kind: 'process' | 'thread', name: string, pid: number, tid = 0): object {
  return { ph: 'M', name: `${kind}_name`, pid, tid, args: { name } };
}

/** A recording in Chrome's Trace Event format: a process for each host, a thread for each stage. */
export function* traceEvents(recording: Recording, hostName: string): Generator<object> {
  const micros = (ms: number): number => Math.round(1000 * Math.max(ms - recording.startMs, 0));
  const pids = new Map<string | undefined, number>([[undefined, THIS_HOST]]);
  const lanes = new Map<RunSite, Lane>();
  yield label('process', hostName, THIS_HOST);
  for (const [id, { name, status, startMs, endMs }] of recording.requests.entries()) {
    const request = { cat: 'request', name, id, pid: THIS_HOST, tid: 0 };
    yield { ...request, ph: 'b', ts: micros(startMs), args: { status } };
    yield { ...request, ph: 'e', ts: micros(endMs) };
  }
  for (const run of recording.runs) {
    const { model, stage, device, peer } = run.site;
    const pid = pids.get(peer?.id) ?? pids.size + 1;
    if (peer && !pids.has(peer.id)) yield label('process', `${peer.name} (peer)`, pid);
    pids.set(peer?.id, pid);
    const lane = lanes.get(run.site) ?? { pid, tid: lanes.size + 1, busyUntilMs: 0 };
    if (!lanes.has(run.site)) yield label('thread', `${model}: ${stage}`, pid, lane.tid);
    lanes.set(run.site, lane);

    // A run that was sent while the one before it ran has waited, which is no part of its transfer.
    const fromMs = Math.max(run.sentMs, lane.busyUntilMs);
    lane.busyUntilMs = run.answeredMs;
    // The two ends share no clock, so each way gets half of what was not compute.
    const wayMs = Math.max(run.answeredMs - fromMs - (run.computeMs ?? Infinity), 0) / 2;
    const [computeFromMs, computeToMs] = [fromMs + wayMs, run.answeredMs - wayMs];
    const slice = (cat: string, name: string, from: number, to: number, args: object): object => ({
      ...{ ph: 'X', cat, name, pid, tid: lane.tid },
      ts: micros(from),
      dur: micros(to) - micros(from),
      args: { model, stage, peer: peer?.name ?? null, ...args },
    });
    const otherEnd = peer ? 'peer' : 'worker';
    yield slice('hop', `hop to ${otherEnd}`, fromMs, computeFromMs, {
      bytes: run.sentBytes,
      waited_ms: fromMs - run.sentMs,
    });
    yield slice('compute', `compute ${stage}`, computeFromMs, computeToMs, {
      device,
      sequences: run.sequences,
      tokens: run.tokens,
      reported_ms: run.computeMs,
    });
    yield slice('hop', `hop from ${otherEnd}`, computeToMs, run.answeredMs, {
      bytes: run.answerBytes,
    });
  }
}
