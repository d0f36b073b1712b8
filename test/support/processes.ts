import fs from 'node:fs';

/** A Linux process's state and parent. */
function statOf(pid: number | string) {
  try {
    const [state, parent] = fs
      .readFileSync(`/proc/${pid}/stat`, 'utf8')
      .split(') ')
      .at(-1)!
      .split(' ');
    return { state, parent: Number(parent) };
  } catch {
    return undefined;
  }
}

/** An orphan that has ended stays listed for as long as nobody collects it. */
export function isRunning(pid: number) {
  return (statOf(pid)?.state ?? 'Z') !== 'Z';
}

export function descendantsOf(pid: number): number[] {
  return fs
    .readdirSync('/proc')
    .filter((name) => /^\d+$/.test(name) && statOf(name)?.parent === pid)
    .flatMap((name) => [Number(name), ...descendantsOf(Number(name))]);
}
