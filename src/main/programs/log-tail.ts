import type { ChildProcess } from 'node:child_process';

const KEPT_CHARACTERS = 2000;

/** Keeps the end of what a child prints, for the error that reports its death. */
export function keepLogTail(child: ChildProcess): () => string {
  let tail = '';
  for (const stream of [child.stdout, child.stderr]) {
    stream?.setEncoding('utf8').on('data', (text: string) => {
      tail = (tail + text).slice(-KEPT_CHARACTERS);
    });
  }
  return () => (tail.trim() === '' ? 'Its log is empty.' : `Its log ends:\n${tail.trim()}\n`);
}

export function describeExit(child: ChildProcess): string {
  return child.signalCode
    ? `was ended by ${child.signalCode}`
    : `exited with code ${child.exitCode ?? '?'}`;
}
