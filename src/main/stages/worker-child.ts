import { spawn, spawnSync, type ChildProcess } from 'node:child_process';
import fs from 'node:fs';
import os from 'node:os';
import { Overdue, StagecoachError } from '../../shared/errors.ts';
import { ignore, settlesWithin } from '../../shared/waiting.ts';
import { inSystem32 } from '../../shared/windows.ts';
import { OFFLINE_VARIABLES } from '../programs/installation.ts';
import { describeExit, keepLogTail } from '../programs/program.ts';

/** How long a dying process gets to flush its log. */
const LAST_WORDS_MS = 500;

/** The operating system's side of a worker: its process, its log and its death. */
export class WorkerChild {
  /** Resolves, with how it happened, when the process is gone or could not start. */
  readonly gone: Promise<string>;
  private readonly child: ChildProcess;
  private readonly logTail: () => string;
  private readonly logEnded: Promise<unknown>;
  private isGone = false;

  constructor(
    private readonly command: readonly string[],
    /** Only our own worker gets one. */
    secret: string | undefined,
    lowPriority = false,
    /** A descriptor that follows the three standard ones. */
    inherited?: number,
  ) {
    const [executable = '', ...parameters] = command;
    // With one thread in libuv's pool, every run is on the same thread, and its caches stay warm.
    const env = { ...process.env, ORT_DISABLE_TELEMETRY: '1', UV_THREADPOOL_SIZE: '1' };
    this.child = spawn(executable, parameters, {
      env: secret ? { ...env, ...OFFLINE_VARIABLES } : env,
      stdio: ['pipe', 'pipe', 'pipe', ...(inherited === undefined ? [] : [inherited])],
      // A process group of its own, so that the whole tree can be killed.
      detached: process.platform !== 'win32',
      windowsHide: true,
    });
    this.logTail = keepLogTail(this.child);
    this.child.stdin?.on('error', ignore).end(secret ?? '');
    this.logEnded = new Promise((resolve) => this.child.once('close', resolve));
    this.gone = new Promise<string>((resolve) => {
      this.child.on('error', (error) => resolve(`could not be started (${error.message})`));
      this.child.on('exit', () => {
        this.killGroup();
        resolve(describeExit(this.child));
      });
    }).finally(() => {
      this.isGone = true;
    });
    if (lowPriority) this.lowerPriority();
  }

  get pid(): number {
    return this.child.pid ?? 0;
  }

  killTree(): void {
    if (this.isGone || this.pid === 0) return;
    if (process.platform === 'win32') {
      spawnSync(inSystem32('taskkill.exe'), ['/pid', String(this.pid), '/t', '/f'], {
        windowsHide: true,
      });
    }
    this.killGroup();
    this.child.kill('SIGKILL');
  }

  /** Ends the process, and makes the error that says what it did and how its log ends. */
  async failure(symptom: string, isOverdue = false): Promise<StagecoachError> {
    const diedItself = await settlesWithin(this.gone, LAST_WORDS_MS);
    this.killTree();
    await settlesWithin(this.logEnded, LAST_WORDS_MS);
    const fate = diedItself ? await this.gone : 'was stopped';
    return new (isOverdue ? Overdue : StagecoachError)(
      'worker_failed',
      `The worker ${this.pid === 0 ? `"${this.command[0] ?? ''}"` : this.pid} ${fate}. ${symptom} ${this.logTail()}`,
      'The next request gets a new worker.',
    );
  }

  private killGroup(): void {
    if (process.platform === 'win32' || this.pid === 0) return;
    try {
      process.kill(-this.pid, 'SIGKILL');
    } catch {
      // No process of the group is left.
    }
  }

  /** Called right after the start, because on Linux only threads that start later inherit the priority. */
  private lowerPriority(): void {
    try {
      if (this.pid === 0) return;
      const { PRIORITY_BELOW_NORMAL } = os.constants.priority;
      os.setPriority(this.pid, PRIORITY_BELOW_NORMAL);
      // Linux shares the CPU out between sessions first, and a worker has one of its own.
      if (process.platform === 'linux')
        fs.writeFileSync(`/proc/${this.pid}/autogroup`, String(PRIORITY_BELOW_NORMAL));
    } catch {
      // The process is gone already, or its priority is lower already.
    }
  }
}
