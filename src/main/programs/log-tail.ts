import type { ChildProcess } from 'node:child_process';

const KEPT_CHARACTERS = 2000;
const DRAIN_MS = 1000;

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
