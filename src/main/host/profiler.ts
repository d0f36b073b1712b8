import fs from 'node:fs';
import path from 'node:path';
import { pipeline } from 'node:stream/promises';
import { StagecoachError } from '../../shared/errors.ts';
import { ignore, SerialQueue } from '../../shared/waiting.ts';
import { onRunTime } from '../stages/run-times.ts';
import { traceEvents, type Recording, type RequestTime } from './trace-events.ts';

/** A run is 0.7 KB of trace, so a profile that nobody stops ends at 70 MB. */
const MAX_RECORDS = 100_000;
/** Any client can have a trace written, so older traces are deleted. */
const KEPT_TRACES = 20;
const TRACE_NAME = /^trace-[\dTZ-]+\.json$/;

/** Records the time of every run and request between a start and a stop. */
export class Profiler {
  private active: { recording: Recording; stopListening: () => void } | undefined;
  private readonly stops = new SerialQueue();

  constructor(
    private readonly folder: string,
    private readonly hostName: () => string,
  ) {}

  /** A profile that is running goes on. */
  start(): void {
    this.active ??= {
      recording: { startMs: performance.now(), runs: [], requests: [], dropped: 0 },
      stopListening: onRunTime((run) => this.openRecording()?.runs.push(run)),
    };
  }

  noteRequest(request: RequestTime): void {
    this.openRecording()?.requests.push(request);
  }

  /** Resolves with the trace's path. If that can't be written, the profile goes on. */
  stop(): Promise<string> {
    return this.stops.run(async () => {
      if (!this.active) {
        const remedy = 'Start one with POST /start_profile.';
        throw new StagecoachError('invalid_request', 'No profile is running.', remedy);
      }
      const { recording } = this.active;
      const { runs, requests } = recording;
      const file = await this.write({ ...recording, runs: [...runs], requests: [...requests] });
      this.close();
      await this.deleteOldTraces().catch(ignore);
      return file;
    });
  }

  close(): void {
    this.active?.stopListening();
    this.active = undefined;
  }

  private openRecording(): Recording | undefined {
    const recording = this.active?.recording;
    if (!recording || recording.runs.length + recording.requests.length < MAX_RECORDS)
      return recording;
    recording.dropped += 1;
    return undefined;
  }

  private async write(recording: Recording): Promise<string> {
    const stamp = new Date().toISOString().replace(/[:.]/g, '-');
    const file = path.join(this.folder, `trace-${stamp}.json`);
    await fs.promises.mkdir(this.folder, { recursive: true });
    try {
      await pipeline(traceText(recording, this.hostName()), fs.createWriteStream(file));
    } catch (error) {
      await fs.promises.rm(file, { force: true });
      throw error;
    }
    return file;
  }

  private async deleteOldTraces(): Promise<void> {
    const names = (await fs.promises.readdir(this.folder)).filter((name) => TRACE_NAME.test(name));
    for (const name of names.sort().slice(0, -KEPT_TRACES))
      await fs.promises.rm(path.join(this.folder, name));
  }
}

/** The trace's JSON comes in pieces, so that a long trace does not stall the host. */
function* traceText(recording: Recording, hostName: string): Generator<string> {
  yield `{"displayTimeUnit":"ms","otherData":{"dropped":${recording.dropped}},"traceEvents":[`;
  let separator = '';
  for (const event of traceEvents(recording, hostName)) {
    yield `${separator}\n${JSON.stringify(event)}`;
    separator = ',';
  }
  yield '\n]}\n';
}
