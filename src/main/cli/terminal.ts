import { createInterface } from 'node:readline/promises';
import type { BridgeEvent } from '../../shared/bridge.ts';
import { formatSize } from '../../shared/sizes.ts';
import type { Progress } from '../../shared/status.ts';

/** Text from models and peers must not steer the terminal. */
export function printable(text: string): string {
  return text.replace(/[^\P{Cc}\n\t]/gu, '');
}

/** A table with a column for each key, which is its heading. */
export function tableOf<Row>(
  rows: readonly Row[],
  columns: Record<string, (row: Row) => string>,
): string {
  const cells = Object.values(columns);
  return table([Object.keys(columns), ...rows.map((row) => cells.map((cell) => cell(row)))]);
}

export function table(rows: readonly (readonly string[])[]): string {
  const widths: number[] = [];
  for (const row of rows)
    row.forEach(({ length }, column) => (widths[column] = Math.max(widths[column] ?? 0, length)));
  return rows
    .map((row) =>
      row
        .map((cell, column) => cell.padEnd(widths[column] ?? 0))
        .join('  ')
        .trimEnd(),
    )
    .join('\n');
}

/** Results go to standard output; progress and logs go to standard error. */
export class Terminal {
  private lastStep = '';
  private hasOpenLine = false;
  private isThinking = false;

  constructor(readonly isJson: boolean) {}

  readonly log = (line: string): void => {
    this.clearProgress();
    process.stderr.write(`${printable(line)}\n`);
  };

  readonly onEvent = (event: BridgeEvent): void => {
    if (event.type === 'progress') this.showProgress(event.progress);
    if (event.type !== 'text' || this.isJson) return;
    this.clearProgress();
    this.markThinking(event.is_reasoning === true);
    (this.isThinking ? process.stderr : process.stdout).write(printable(event.text));
  };

  result(value: unknown, forPeople: string): void {
    this.clearProgress();
    this.markThinking(false);
    process.stdout.write(`${this.isJson ? JSON.stringify(value) : printable(forPeople)}\n`);
  }

  /** Asks the person at the terminal. Resolves with undefined where nobody is there to answer. */
  async ask(question: string, signal: AbortSignal): Promise<string | undefined> {
    if (!process.stdin.isTTY || this.isJson) return undefined;
    const lines = createInterface({ input: process.stdin, output: process.stderr });
    return (await lines.question(question, { signal }).finally(() => lines.close())).trim();
  }

  /** A model's thoughts are no result: they go to standard error, as a paragraph of their own. */
  private markThinking(isThinking: boolean): void {
    if (isThinking !== this.isThinking) process.stderr.write(isThinking ? 'Thinking: ' : '\n\n');
    this.isThinking = isThinking;
  }

  private showProgress({
    text,
    done_bytes: done = 0,
    total_bytes: total,
    fraction,
  }: Progress): void {
    const share = total ? done / total : (fraction ?? 0);
    const percent = total || fraction !== undefined ? `: ${Math.floor(share * 100)}%` : '';
    const line = printable(`${text}${percent}${total ? ` of ${formatSize(total)}` : ''}`);
    if (process.stderr.isTTY) {
      process.stderr.write(`\r\x1b[K${line.slice(0, process.stderr.columns - 1 || undefined)}`);
      this.hasOpenLine = true;
      return;
    }
    const step = `${text}/${Math.floor(share * 4)}`;
    if (step !== this.lastStep) this.log(line);
    this.lastStep = step;
  }

  private clearProgress(): void {
    if (this.hasOpenLine) process.stderr.write('\r\x1b[K');
    this.hasOpenLine = false;
  }
}
