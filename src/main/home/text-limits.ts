import { StagecoachError } from '../../shared/errors.ts';
import { JSON_LIMITS, jsonExcess, type JsonLimits } from '../../shared/json-limits.ts';
import { formatExactSize, formatSize, MIB } from '../../shared/sizes.ts';

export const MAX_TEXT_BYTES = 256 * MIB;

function tooLarge(subject: string, how: string): StagecoachError {
  return new StagecoachError(
    'config_unreadable',
    `${subject} is too large to read: ${how}.`,
    'Check that it is the right file, or replace it with a smaller one.',
  );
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
