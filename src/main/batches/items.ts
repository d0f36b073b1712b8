// Reads a batch's inputs as items, one at a time, so that their number costs no memory.
import fs from 'node:fs';
import path from 'node:path';
import { codeOf, messageOf, StagecoachError } from '../../shared/errors.ts';
import { JSON_LIMITS, jsonExcess } from '../../shared/json-limits.ts';
import { MIB } from '../../shared/sizes.ts';
import { parseWritten } from '../../shared/written-json.ts';
import { encodingOf } from '../home/text-files.ts';

/** A line may hold a picture or a recording in base64. */
export const LONGEST_LINE = 32 * MIB;
/** Of a line that is too long, the output shows this many characters. */
const SHOWN_CHARACTERS = 200;
/** What systems and programs leave in folders, besides the names that start with a dot. */
const CLUTTER =
  /^(\.|~\$)|^(thumbs\.db|ehthumbs\.db|desktop\.ini|__macosx|@eadir|icon\r|\$recycle\.bin|system volume information)$|:zone\.identifier$/i;
const LIST = /\.(txt|jsonl|ndjson)$/i;
/** Each of these holds many items, and would be taken for one. */
const TABLE = /\.(csv|tsv|json|xlsx?|parquet|zip)$/i;

export type Content =
  | { readonly kind: 'file'; readonly path: string; readonly changedAtMs: number }
  /** `folder` is that of its list. Relative paths start there. */
  | { readonly kind: 'line'; readonly value: unknown; readonly folder: string }
  | { readonly kind: 'fault'; readonly error: StagecoachError };

export interface Item {
  /** What the output calls it. */
  readonly input: unknown;
  readonly content: Content;
  /** Of a line. */
  readonly characters: number;
}

export interface Source {
  readonly path: string;
  /** Files are named by their paths from here. Without it, by their whole paths. */
  readonly root?: string;
}

export function invalidInput(message: string, remedy: string): StagecoachError {
  return new StagecoachError('invalid_request', message, remedy);
}

/** Throws unless a path is something that a batch can read. */
export async function checkSource(file: string): Promise<void> {
  const stats = await fs.promises.stat(file).catch((error: unknown) => {
    if (codeOf(error) !== 'ENOENT') throw error;
    const message = `There is no file or folder "${file}".`;
    throw new StagecoachError('file_unreadable', message, 'Check the path.');
  });
  if (stats.isDirectory() || (stats.isFile() && !TABLE.test(file))) return;
  throw invalidInput(
    `A batch can't take its items from "${path.basename(file)}".`,
    'Give a folder, a .txt file with a text on each line, or a .jsonl file.',
  );
}

/** `isOwn` tells the paths that the batch itself writes. */
export async function* itemsOf(
  sources: readonly Source[],
  isOwn: (realPath: string) => boolean,
): AsyncGenerator<Item> {
  for (const { path: given, root } of sources) {
    await checkSource(given);
    const isFolder = (await fs.promises.stat(given)).isDirectory();
    if (!isFolder && LIST.test(given)) yield* listed(given);
    else {
      for await (const [file, content] of filesIn(given, isOwn, [])) {
        const input =
          root === undefined ? file : path.relative(root, file).replaceAll(path.sep, '/');
        yield { input, content, characters: 0 };
      }
    }
  }
}

/** In the order of the names' characters, which no locale changes. Links are followed, but not in a circle. */
async function* filesIn(
  file: string,
  isOwn: (realPath: string) => boolean,
  above: readonly string[],
): AsyncGenerator<[file: string, content: Content]> {
  let names: string[] = [];
  let real = file;
  try {
    const stats = await fs.promises.stat(file);
    real = await fs.promises.realpath(file);
    if (isOwn(real) || above.includes(real)) return;
    if (stats.isDirectory()) names = await fs.promises.readdir(file);
    // A file that is copied over another keeps its old mtime, but not its ctime.
    else if (stats.isFile()) yield [file, { kind: 'file', path: file, changedAtMs: stats.ctimeMs }];
  } catch (error) {
    if (above.length === 0) throw error;
    const remedy = 'Check the path and its permissions.';
    const fault = new StagecoachError('file_unreadable', `${messageOf(error)}.`, remedy);
    yield [file, { kind: 'fault', error: fault }];
  }
  for (const name of names.sort())
    if (!CLUTTER.test(name)) yield* filesIn(path.join(file, name), isOwn, [...above, real]);
}

/** An item for each line that isn't blank. */
export async function* listed(file: string): AsyncGenerator<Item> {
  const [isText, folder] = [/\.txt$/i.test(file), path.dirname(file)];
  let number = 0;
  for await (const line of linesOf(file)) {
    number += 1;
    const fault = (input: string, reason: string, remedy: string): Item => ({
      input,
      content: { kind: 'fault', error: invalidInput(`Line ${number} ${reason}.`, remedy) },
      characters: 0,
    });
    const text = line.trim();
    if (text === '') continue;
    const excess =
      line.length > LONGEST_LINE
        ? `it has more than ${LONGEST_LINE} characters`
        : !isText && jsonExcess(Buffer.from(text), JSON_LIMITS.message);
    if (excess) {
      yield fault(text.slice(0, SHOWN_CHARACTERS), `is over a limit: ${excess}`, 'Split it.');
      continue;
    }
    let value: unknown;
    try {
      value = isText ? text : parseWritten(text);
    } catch (error) {
      const remedy = 'Write one whole JSON value on each line, or give texts in a .txt file.';
      yield fault(text, `is not valid JSON: ${messageOf(error)}`, remedy);
      continue;
    }
    yield { input: value, content: { kind: 'line', value, folder }, characters: text.length };
  }
}

/** A line that is too long is cut a little past the limit. */
async function* linesOf(file: string): AsyncGenerator<string> {
  let decoder: InstanceType<typeof TextDecoder> | undefined;
  const decode = (bytes?: Buffer): string => {
    try {
      if (bytes) decoder ??= new TextDecoder(encodingOf(bytes), { fatal: true });
      return decoder?.decode(bytes, { stream: bytes !== undefined }) ?? '';
    } catch {
      const message = `"${path.basename(file)}" is neither UTF-8 nor UTF-16 text.`;
      throw invalidInput(message, 'Save it as UTF-8.');
    }
  };
  let [open, endsInReturn] = ['', false];
  for await (const bytes of fs.createReadStream(file) as AsyncIterable<Buffer>) {
    const text = decode(bytes);
    const pieces = text.slice(endsInReturn && text.startsWith('\n') ? 1 : 0).split(/\r\n|\r|\n/);
    endsInReturn = text.endsWith('\r');
    for (const [index, piece] of pieces.entries()) {
      if (index > 0) yield open;
      if (index > 0) open = piece;
      else if (open.length <= LONGEST_LINE) open += piece;
    }
  }
  yield open + decode();
}
