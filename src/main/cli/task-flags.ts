// The flags with which an owner says a graph's task. Each is a field of `taskSettingsSchema`.
import path from 'node:path';
import type { Command } from 'commander';
import { z } from 'zod';
import { parseOrThrow, StagecoachError } from '../../shared/errors.ts';
import { parseLabels } from '../../shared/labels.ts';
import { taskSettingsSchema, type TaskSettings } from '../../shared/task-settings.ts';
import { readText } from '../home/text-files.ts';

export const TASK_NAMES = taskSettingsSchema.shape.name.options;

const FIELDS = Object.entries(taskSettingsSchema.omit({ name: true }).shape).map(
  ([key, schema]) => ({
    key,
    schema: schema as z.ZodOptional<z.ZodType>,
    flag: `--${key.replaceAll('_', '-')}`,
    option: key.replace(/_(.)/g, (_, letter: string) => letter.toUpperCase()),
  }),
);

export function addTaskFlags(command: Command): Command {
  for (const { key, schema, flag } of FIELDS) {
    const value = schema.unwrap();
    const shown = value instanceof z.ZodEnum ? value.options.join('|') : 'VALUE';
    command.option(`${flag} <${key === 'labels' ? 'FILE' : shown}>`, schema.description);
  }
  return command;
}

/** A flag's text as a number or a list of numbers where its field takes that, and else as it is. */
function valueOf(schema: z.ZodType, text: string): unknown {
  const numbers = text
    .replace(/[[\]()]/g, '')
    .trim()
    .split(/[\s,]+/)
    .map(Number);
  const readings = [numbers.length === 1 ? numbers[0] : numbers, text];
  const fallback = numbers.some(Number.isNaN) ? text : readings[0];
  return readings.find((reading) => schema.safeParse(reading).success) ?? fallback;
}

/** Splits a command's options into the task that they say, if they name one, and the others. */
export function takeTask<Options extends object>(
  name: string | undefined,
  options: Options,
): { task?: TaskSettings; others: Options } {
  const given = new Map<string, unknown>(Object.entries(options));
  const settings: Record<string, unknown> = { name };
  for (const { key, schema, flag, option } of FIELDS) {
    const text = given.get(option);
    if (typeof text !== 'string') continue;
    if (name === undefined)
      throw new StagecoachError(
        'invalid_request',
        `${flag} belongs to a task.`,
        'Name the task too.',
      );
    settings[key] =
      key === 'labels' ? parseLabels(readText(text), path.basename(text)) : valueOf(schema, text);
    given.delete(option);
  }
  const others = Object.fromEntries(given) as Options;
  if (name === undefined) return { others };
  const task = parseOrThrow(taskSettingsSchema, settings, {
    code: 'invalid_request',
    subject: 'The task',
    remedy: 'docs/tasks.md lists the settings.',
  });
  return { task, others };
}
