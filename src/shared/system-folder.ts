import path from 'node:path';

/** A file of Windows' own, by absolute path so that no other folder can supply it. */
export function inSystem32(...parts: string[]): string {
  return path.join(process.env.SystemRoot ?? 'C:\\Windows', 'System32', ...parts);
}
