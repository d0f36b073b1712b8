// A header's values, with their types checked.
import { z } from 'zod';
import { parseOrThrow, StagecoachError } from '../../../../shared/errors.ts';
import type { GgufHeader } from './header.ts';

export const OTHER_FILE = 'Add another GGUF file of this model, or its safetensors checkpoint.';

/** The value of a key, if the file has it. */
export function valueOf<Value>(
  header: GgufHeader,
  key: string,
  schema: z.ZodType<Value>,
): Value | undefined {
  return parseOrThrow(schema.optional(), header.get(key), {
    code: 'config_unreadable',
    subject: `"${key}" in "${header.name}"`,
    remedy: OTHER_FILE,
  });
}

export function requiredValue<Value>(
  header: GgufHeader,
  key: string,
  schema: z.ZodType<Value>,
): Value {
  const value = valueOf(header, key, schema);
  if (value !== undefined) return value;
  throw new StagecoachError('config_unreadable', `"${header.name}" has no "${key}".`, OTHER_FILE);
}

/** For a value that only helps, such as a name. */
export function textOf(header: GgufHeader, key: string): string {
  return z.string().catch('').parse(header.get(key));
}

/** `served` ends the sentence "Stagecoach …". */
export function unsupportedValue(header: GgufHeader, key: string, served: string): StagecoachError {
  const value = JSON.stringify(header.get(key) ?? null);
  const shown = value.length > 100 ? `${value.slice(0, 100)}…` : value;
  const message = `"${header.name}" sets "${key}" to ${shown}; Stagecoach ${served}.`;
  return new StagecoachError('architecture_unsupported', message, 'Add another model.');
}
