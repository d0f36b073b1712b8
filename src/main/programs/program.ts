import { spawn, type ChildProcess } from 'node:child_process';
import { createRequire } from 'node:module';
import os from 'node:os';
import { Worker } from 'node:worker_threads';
import type Koffi from 'koffi';
import { asStagecoachError, StagecoachError, type ErrorBody } from '../../shared/errors.ts';
import { ignore, onAbort } from '../../shared/waiting.ts';
import { OFFLINE_VARIABLES, nodeBinary, packagePath } from './installation.ts';

const KEPT_CHARACTERS = 2000;
const DRAIN_MS = 1000;
const PR_SET_PDEATHSIG = 1;

type Answer = { progress: unknown } | { result: unknown } | { error: ErrorBody; param?: string };

export interface ProgramOptions {
  /** The entry file, under dist/main. */
  readonly entry: string;
  readonly heapMib: number;
  /** Limits V8's space for short-lived objects. Less of it saves memory, and may cost time. */
  readonly semiSpaceMib?: number;
  /** How many threads do its file work and its asynchronous native calls. Node's own number is 4. */
  readonly threads?: number;
  /** True if it never uses the internet. */
  readonly isOffline?: boolean;
  /** True if requests or results hold typed arrays, which then cross as they are, not as JSON. */
  readonly sendsBytes?: boolean;
  /** Makes the error for a program that has died. `how` is a phrase such as "exited with code 1". */
  readonly died: (how: string) => StagecoachError;
}

/** A child process of ours that answers one request at a time, off the host's event loop. */
export class Program<Request extends object, Result, Progress = never> {
  private readonly child: ChildProcess;
  private readonly exited: Promise<StagecoachError>;
  private listener: (answer: Answer) => void = ignore;

  constructor(options: ProgramOptions) {
    const { entry, heapMib, semiSpaceMib, threads, isOffline, sendsBytes, died } = options;
    const heap = [`--max-old-space-size=${heapMib}`];
    if (semiSpaceMib) heap.push(`--max-semi-space-size=${semiSpaceMib}`);
    const parameters = [...heap, packagePath('dist/main', entry)];
    this.child = spawn(nodeBinary(), parameters, {
      stdio: ['pipe', 'pipe', 'pipe', 'ipc'],
      serialization: sendsBytes ? 'advanced' : 'json',
      windowsHide: true,
      env: {
        ...process.env,
        ...(threads && { UV_THREADPOOL_SIZE: String(threads) }),
        ...(isOffline && OFFLINE_VARIABLES),
      },
    });
    const logTail = keepLogTail(this.child);
    this.child.on('message', (answer: Answer) => this.listener(answer));
    this.exited = new Promise((resolve) => {
      this.child.on('error', (error) => resolve(died(`failed: ${error.message}.`)));
      this.child.on('close', () => resolve(died(`${describeExit(this.child)}. ${logTail()}`)));
    });
    void this.exited.then((error) => this.listener({ error: error.toBody() }));
  }

  get isAlive(): boolean {
    return this.child.connected && !this.child.killed;
  }

  /** Aborting ends the program: it may be stuck where it can't hear us. */
  async ask(
    request: Request,
    signal?: AbortSignal,
    onProgress: (progress: Progress) => void = ignore,
  ): Promise<Result> {
    const stopListening = onAbort(signal, () => this.child.kill('SIGKILL'));
    try {
      return await new Promise<Result>((resolve, reject) => {
        this.listener = (answer) => {
          if ('progress' in answer) onProgress(answer.progress as Progress);
          else if ('result' in answer) resolve(answer.result as Result);
          else if (signal?.aborted) reject(signal.reason as Error);
          else reject(StagecoachError.fromBody(answer.error, answer.param));
        };
        this.child.send(request, ignore);
      });
    } finally {
      stopListening();
    }
  }

  async close(): Promise<void> {
    this.child.kill('SIGKILL');
    await this.exited;
  }
}

/** The child's side of a Program. `maxRssMib` also limits what libraries allocate outside the heap. */
export function answerRequests(
  handle: (request: never, report: (progress: unknown) => void) => unknown,
  maxRssMib?: number,
): void {
  const send = (answer: Answer): void => void process.send?.(answer, ignore);
  const answer = async (request: never): Promise<void> => {
    try {
      send({ result: await handle(request, (progress) => send({ progress })) });
    } catch (thrown) {
      const error = asStagecoachError(thrown);
      send({ error: error.toBody(), param: error.param });
    }
  };
  process.on('message', (request) => void answer(request as never));
  process.on('disconnect', () => process.exit(0));
  if (process.platform === 'linux') dieWithParent();
  // Windows ends a child with Node's job object. A thread takes 10 MiB, so it is the last resort.
  if (process.platform === 'darwin' || maxRssMib !== undefined) {
    const options = { env: {}, execArgv: [], workerData: maxRssMib };
    new Worker(packagePath('dist/main/programs/lifeline.js'), options).unref();
  }
  // Ctrl+C reaches the whole process group. The host decides what ends.
  process.on('SIGINT', ignore);
}

/** Has Linux end this process with the host, even if it is in an endless loop then. */
function dieWithParent(): void {
  const koffi = createRequire(import.meta.url)('koffi') as typeof Koffi;
  const prctl = koffi.load('libc.so.6').func('int prctl(int option, unsigned long signal)');
  prctl(PR_SET_PDEATHSIG, os.constants.signals.SIGKILL);
}

/** Keeps the end of what a child prints, for the error that reports its death. */
export function keepLogTail(child: ChildProcess): () => string {
  let tail = '';
  for (const stream of [child.stdout, child.stderr]) {
    stream?.setEncoding('utf8').on('data', (text: string) => {
      tail = (tail + text).slice(-KEPT_CHARACTERS);
    });
    // What the child started may outlive it and hold the pipe, which would keep us from exiting.
    child.once('exit', () => setTimeout(() => stream?.destroy(), DRAIN_MS).unref());
  }
  return () => (tail.trim() === '' ? 'Its log is empty.' : `Its log ends:\n${tail.trim()}\n`);
}

export function describeExit(child: ChildProcess): string {
  return child.signalCode
    ? `was ended by ${child.signalCode}`
    : `exited with code ${child.exitCode ?? '?'}`;
}
