import type { StageStatus } from '../../shared/status.ts';

/** "1 stage", "4 stages". */
export function counted(count: number, noun: string): string {
  return `${count.toLocaleString('en')} ${noun}${count === 1 ? '' : 's'}`;
}

export function formatDuration(seconds: number): string {
  if (seconds === 0) return '0 s';
  if (seconds < 0.01) return `${(seconds * 1000).toFixed(seconds < 0.001 ? 2 : 1)} ms`;
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 60) return `${seconds.toFixed(1)} s`;
  const minutes = Math.floor(seconds / 60);
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

/** An estimate, so it is no more exact than it can be. */
export function formatTimeLeft(seconds: number): string {
  if (seconds < 55) return `about ${Math.max(Math.ceil(seconds / 5), 1) * 5} s`;
  return `about ${formatDuration(Math.max(Math.round(seconds / 60), 1) * 60)}`;
}

/** A time in a recording: "0:07", "1:02:03". */
export function formatClock(seconds: number): string {
  return new Date(seconds * 1000)
    .toISOString()
    .slice(11, 19)
    .replace(/^(00:0?|0)/, '');
}

/** Rounded down, so that 100% means all. */
export function formatFraction(fraction: number): string {
  return `${Math.floor(fraction * 100 + 1e-9)}%`;
}

/** The time alone for today, and otherwise the day. */
export function formatMoment(iso: string): string {
  const date = new Date(iso);
  return date.toDateString() === new Date().toDateString()
    ? date.toLocaleTimeString(undefined, { timeStyle: 'short' })
    : date.toLocaleDateString(undefined, { dateStyle: 'medium' });
}

export function shortProvider(provider: string): string {
  return provider.replace(/ExecutionProvider$/, '').replace(/^Dml$/, 'DirectML');
}

export function hostNameOf({ peer }: Pick<StageStatus, 'peer'>): string {
  return peer?.name ?? 'This PC';
}

/** "Erf ×2, TopK", the commonest first. Those after the first `most` are only counted. */
export function listOps(ops: Readonly<Record<string, number>>, most = Infinity): string {
  const named = Object.entries(ops)
    .sort(([, a], [, b]) => b - a)
    .map(([op, count]) => (count === 1 ? op : `${op} ×${count}`));
  const rest = named.length > most ? ` and ${named.length - most} more` : '';
  return named.slice(0, most).join(', ') + rest;
}
