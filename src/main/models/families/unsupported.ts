// Refuses, by its name, a setting of config.json that would change the maths.
import { StagecoachError } from '../../../shared/errors.ts';

export function unsupported(setting: string, value: unknown, supported: string): StagecoachError {
  return new StagecoachError(
    'architecture_unsupported',
    `config.json sets "${setting}" to ${JSON.stringify(value ?? null)}; Stagecoach builds ${supported}.`,
    'Add an ONNX export of this model instead. The hub has many under onnx-community, and `optimum-cli export onnx --model MODEL FOLDER` makes one.',
  );
}

/** Refuses a setting that would change the maths, unless it has one of these values or none. */
export function allowOnly(setting: string, value: unknown, ...allowed: unknown[]): void {
  if (value === undefined || value === null || allowed.includes(value)) return;
  throw unsupported(setting, value, `only ${allowed.map((one) => JSON.stringify(one)).join(', ')}`);
}
