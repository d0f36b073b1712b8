import { randomUUID } from 'node:crypto';
import fs from 'node:fs';
import path from 'node:path';
import { messageOf, StagecoachError } from '../../shared/errors.ts';
import { JSON_LIMITS, jsonExcess, type JsonLimits } from '../../shared/json-limits.ts';
import { formatExactSize, formatSize, MIB } from '../../shared/sizes.ts';
import { renameSync } from './rename.ts';

export const MAX_TEXT_BYTES = 256 * MIB;

/** Editors save UTF-8 or UTF-16, with a byte-order mark or without. */
export function encodingOf([first, second]: Uint8Array): string {
  const isLittleEndian = (first === 0xff && second === 0xfe) || second === 0;
  const isBigEndian = (first === 0xfe && second === 0xff) || first === 0;
  return isLittleEndian ? 'utf-16le' : isBigEndian ? 'utf-16be' : 'utf-8';
}

export function readText(file: string): string {
  checkTextSize(`"${path.basename(file)}"`, fs.statSync(file).size);
  const bytes = fs.readFileSync(file);
  try {
    return new TextDecoder(encodingOf(bytes), { fatal: true }).decode(bytes);
  } catch {
    const message = `"${path.basename(file)}" is neither UTF-8 nor UTF-16 text.`;
    throw new StagecoachError('config_unreadable', message, 'Save it as UTF-8.');
  }
}

interface JsonOptions {
  readonly shownName?: string;
  readonly parse?: (text: string) => unknown;
  readonly limits?: JsonLimits;
}

export function readJson(
  file: string,
  { shownName = file, parse = JSON.parse, limits }: JsonOptions = {},
): unknown {
  const text = readText(file);
  checkJsonLimits(`"${shownName}"`, text, limits);
  try {
    return parse(text);
  } catch (error) {
    const message = `"${shownName}" is not valid JSON: ${messageOf(error).replace(/\s+/g, ' ')}.`;
    throw new StagecoachError('config_unreadable', message, 'Correct the file, or replace it.');
  }
}

/** Makes a folder's renames outlast a power cut, so that no later step overtakes them. */
export function syncFolder(folder: string): void {
  let descriptor: number | undefined;
  try {
    descriptor = fs.openSync(folder, 'r');
    fs.fsyncSync(descriptor);
  } catch {
    // Windows and some network drives can't sync a folder. The renames have still happened.
  } finally {
    if (descriptor !== undefined) fs.closeSync(descriptor);
  }
}

/** Deletes what a process that was killed in `writeJson` has left in a folder. */
export function deleteUnfinishedJson(folder: string): void {
  try {
    for (const name of fs.readdirSync(folder)) {
      if (/\.json\.[0-9a-f-]{36}\.tmp$/.test(name)) fs.rmSync(path.join(folder, name));
    }
  } catch {
    // A folder that is missing or can't be used must not stop a start. Whoever needs it says so.
  }
}

/**
 * Replaces a file whole or not at all, even if the power fails. Only its owner can read it.
 *
 * The package write-file-atomic (7.0) won't do. It misses a short write, so on a nearly full disk it
 * puts half a file in place, and its leftovers look like a user's backups (settings.json.20261231).
 */
export function writeJson(file: string, value: unknown): void {
  const temporary = `${file}.${randomUUID()}.tmp`;
  try {
    const text = `${JSON.stringify(value, null, 2)}\n`;
    fs.writeFileSync(temporary, text, { mode: 0o600, flush: true });
    renameSync(temporary, file);
    syncFolder(path.dirname(file));
  } finally {
    fs.rmSync(temporary, { force: true });
  }
}

function tooLarge(subject: string, how: string): StagecoachError {
  const remedy = 'Check that it is the right file, or replace it with a smaller one.';
  const message = `${subject} is too large to read: ${how}.`;
  return new StagecoachError('config_unreadable', message, remedy);
}

export function checkTextSize(subject: string, bytes: number): void {
  if (bytes <= MAX_TEXT_BYTES) return;
  const limit = formatSize(MAX_TEXT_BYTES);
  throw tooLarge(subject, `it has ${formatExactSize(bytes)}, and the limit is ${limit}`);
}

/** Throws if JSON is too deep or too full to be parsed. Whether it is valid is left to the parser. */
export function checkJsonLimits(
  subject: string,
  text: string,
  limits: JsonLimits = JSON_LIMITS.file,
): void {
  const excess = jsonExcess(Buffer.from(text), limits);
  if (excess !== undefined) throw tooLarge(subject, excess);
}
