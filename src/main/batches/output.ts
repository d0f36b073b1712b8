// A batch's output file is also its memory: its lines say which items are done. So nothing else can be
// out of step with it after a kill.
import fs from 'node:fs';
import type { FileHandle } from 'node:fs/promises';
import path from 'node:path';
import { tryLock } from 'fs-native-extensions';
import type { BatchItem } from '../../shared/batches.ts';
import { StagecoachError } from '../../shared/errors.ts';
import { MIB } from '../../shared/sizes.ts';
import { ignore } from '../../shared/waiting.ts';
import { asWritten } from '../../shared/written-json.ts';
import { rename } from '../home/rename.ts';
import { syncFolder } from '../home/text-files.ts';
import type { Item } from './items.ts';

/** On Windows a lock keeps readers out too, so it is on a byte that no file reaches. */
const LOCKED_BYTE = 2 ** 50;
const SYNC_INTERVAL_MS = 2_000;
/** Only another kind of file has a longer line. */
const LONGEST_LINE_BYTES = 256 * MIB;
const LINE_START = '{"input":';
const NEWLINE = 0x0a;
const OTHER_OUTPUT = 'Name another output, or delete this one to start anew.';

export interface Line {
  readonly text: string;
  /** The offset after it. */
  readonly end: number;
  readonly isEnded: boolean;
}

/** The lines of a file between two offsets. */
export async function* linesIn(file: string, start = 0, end = Infinity): AsyncGenerator<Line> {
  if (start >= end) return;
  const decoder = new TextDecoder();
  let [pieces, lineStart, offset] = [[] as Buffer[], start, start];
  const stream = fs.createReadStream(file, { start, end: end - 1 }) as AsyncIterable<Buffer>;
  for await (const bytes of stream) {
    let from = 0;
    for (let to; (to = bytes.indexOf(NEWLINE, from)) >= 0; from = to + 1) {
      const text = decoder.decode(Buffer.concat([...pieces, bytes.subarray(from, to)]));
      [pieces, lineStart] = [[], offset + to + 1];
      yield { text, end: lineStart, isEnded: true };
    }
    pieces.push(bytes.subarray(from));
    offset += bytes.length;
    if (offset - lineStart > LONGEST_LINE_BYTES) throw unrelated(file);
  }
  if (offset > lineStart)
    yield { text: decoder.decode(Buffer.concat(pieces)), end: offset, isEnded: false };
}

/** Undefined unless the text is a line of some batch's output. */
export function parseLine(text: string): BatchItem | undefined {
  try {
    const value: unknown = JSON.parse(text);
    const isItem = value instanceof Object && 'input' in value;
    return isItem && ('result' in value || 'error' in value) ? (value as BatchItem) : undefined;
  } catch {
    return undefined;
  }
}

export function formatLine({ input }: Item, outcome: object): string {
  return `${LINE_START}${asWritten(input)},${JSON.stringify(outcome).slice(1)}\n`;
}

/** Whether a kill can have left this at the end. After a power cut, the unwritten rest reads as zeros. */
function isHalfWritten(text: string): boolean {
  const written = text.replaceAll('\0', '');
  if (!LINE_START.startsWith(written.slice(0, LINE_START.length))) return false;
  try {
    JSON.parse(written);
    return written !== text;
  } catch {
    return true;
  }
}

function unrelated(file: string): StagecoachError {
  const message = `"${file}" exists and is no batch's output, so it is left as it is.`;
  return new StagecoachError('output_in_use', message, 'Name another output.');
}

export function beingWritten(file: string): StagecoachError {
  const message = `Another batch is writing "${file}".`;
  return new StagecoachError('output_in_use', message, 'Let it finish, or name another output.');
}

export function ofOtherBatch(file: string, how: string): StagecoachError {
  const message = `"${file}" has results ${how}, so it is left as it is.`;
  return new StagecoachError('output_in_use', message, OTHER_OUTPUT);
}

/** The file that a path means, through any links, whether it exists yet or not. */
export function realPathOf(file: string): string {
  if (fs.existsSync(file)) return fs.realpathSync.native(file);
  const folder = path.dirname(file);
  return folder === file ? file : path.join(realPathOf(folder), path.basename(file));
}

async function openLocked(file: string, mode?: number): Promise<FileHandle> {
  if (fs.statSync(file, { throwIfNoEntry: false })?.isFile() === false) throw unrelated(file);
  const handle = await fs.promises.open(file, fs.constants.O_RDWR | fs.constants.O_CREAT, mode);
  try {
    if (tryLock(handle.fd, LOCKED_BYTE, 1)) return handle;
  } catch {
    // Some network drives have no locks. One host still runs only one batch for each output.
    return handle;
  }
  await handle.close();
  throw beingWritten(file);
}

/** An item, with its line if the output has a result for it that still holds. */
export interface Matched {
  readonly item: Item;
  readonly kept?: Line;
}

/** What an output has of a batch's items. */
export interface Survey {
  readonly total: number;
  readonly kept: number;
  /** The offset after the last line that is kept. */
  readonly keptEnd: number;
  /** Whether the kept lines start the file and are the first items', so that the rest can be appended. */
  readonly isPrefix: boolean;
}

/** An output file that this batch has locked. */
export class Output {
  /** Where the next line goes. */
  bytes = 0;
  /** While new lines go between old ones, all go to this file, which then takes the output's place. */
  private draft: FileHandle | undefined;
  private syncedAtMs = performance.now();

  private constructor(
    readonly file: string,
    private handle: FileHandle,
    private isNew: boolean,
  ) {}

  static async open(file: string): Promise<Output> {
    const isNew = !fs.existsSync(file);
    await fs.promises.mkdir(path.dirname(file), { recursive: true });
    return new Output(file, await openLocked(file), isNew);
  }

  get isDrafting(): boolean {
    return this.draft !== undefined;
  }

  private get draftFile(): string {
    return path.join(path.dirname(this.file), `.${path.basename(this.file)}.draft`);
  }

  async hasResults(): Promise<boolean> {
    const results = this.results();
    const { done } = await results.next();
    await results.return(undefined);
    return !done;
  }

  /**
   * Pairs the items with the results up to an offset. Items may have been added anywhere. Those that
   * failed, and files that have changed since `sinceMs`, are to be done again. A result whose input is
   * gone would be lost, so this then throws.
   */
  async *match(items: AsyncIterable<Item>, sinceMs: number, end?: number): AsyncGenerator<Matched> {
    const results = this.results(end);
    try {
      let { value: next } = await results.next();
      for await (const item of items) {
        if (!next || next.key !== JSON.stringify(item.input)) {
          yield { item };
          continue;
        }
        const { line } = next;
        ({ value: next } = await results.next());
        const isStale = item.content.kind === 'file' && item.content.changedAtMs > sinceMs;
        yield { item, kept: isStale ? undefined : line };
      }
      if (!next) return;
      const input = next.key.length > 200 ? `${next.key.slice(0, 200)}…` : next.key;
      throw ofOtherBatch(this.file, `for inputs that are gone or have moved, such as ${input}`);
    } finally {
      await results.return(undefined);
    }
  }

  /** Changes nothing. */
  async survey(items: AsyncIterable<Item>, sinceMs: number, signal: AbortSignal): Promise<Survey> {
    let [total, kept, keptEnd, isPrefix] = [0, 0, 0, true];
    for await (const { kept: line } of this.match(items, sinceMs)) {
      signal.throwIfAborted();
      total += 1;
      if (!line) continue;
      kept += 1;
      const start = line.end - Buffer.byteLength(line.text) - 1;
      isPrefix &&= kept === total && start === keptEnd && line.isEnded;
      keptEnd = line.end;
    }
    return { total, kept, keptEnd, isPrefix };
  }

  /** Unless the kept lines are a prefix, they are to be appended too, and `adoptDraft` called after the last. */
  async begin({ isPrefix, keptEnd }: Survey): Promise<void> {
    this.isNew = false;
    await this.discardDraft();
    if (!isPrefix) this.draft = await openLocked(this.draftFile, (await this.handle.stat()).mode);
    await this.truncate(isPrefix ? keptEnd : 0);
  }

  /** Writes whole lines, or on a full disk none of them. */
  async append(text: string): Promise<void> {
    const handle = this.draft ?? this.handle;
    const bytes = Buffer.from(text);
    try {
      for (let at = 0; at < bytes.length;)
        at += (await handle.write(bytes, at, bytes.length - at, this.bytes + at)).bytesWritten;
    } catch (error) {
      await handle.truncate(this.bytes).catch(ignore);
      throw error;
    }
    this.bytes += bytes.length;
    if (performance.now() - this.syncedAtMs > SYNC_INTERVAL_MS) await this.sync();
  }

  async truncate(bytes: number): Promise<void> {
    await (this.draft ?? this.handle).truncate(bytes);
    this.bytes = bytes;
  }

  async sync(): Promise<void> {
    await (this.draft ?? this.handle).datasync();
    this.syncedAtMs = performance.now();
  }

  async adoptDraft(): Promise<void> {
    const { draft, handle } = this;
    if (!draft) return;
    await this.sync();
    // Windows replaces no file that is open.
    if (process.platform === 'win32') await handle.close();
    await rename(this.draftFile, this.file);
    syncFolder(path.dirname(this.file));
    [this.handle, this.draft] = [draft, undefined];
    await handle.close();
  }

  /** Leaves no file behind for a batch that never began. */
  async close(): Promise<void> {
    await this.discardDraft();
    await this.handle.close();
    if (this.isNew) await fs.promises.rm(this.file, { force: true });
  }

  private async discardDraft(): Promise<void> {
    await this.draft?.close();
    this.draft = undefined;
    await fs.promises.rm(this.draftFile, { force: true });
  }

  /** The lines that have a result. Throws at one that no batch has written. */
  private async *results(end?: number): AsyncGenerator<{ key: string; line: Line }, undefined> {
    for await (const line of linesIn(this.file, 0, end)) {
      const item = parseLine(line.text);
      if (item && 'result' in item) yield { key: JSON.stringify(item.input), line };
      else if (!item && line.text.trim() !== '' && (line.isEnded || !isHalfWritten(line.text)))
        throw unrelated(this.file);
    }
    return undefined;
  }
}
