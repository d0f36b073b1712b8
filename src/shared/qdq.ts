// Quantising a graph into the QDQ form, as the window, the command line and the host speak of it.
import { z } from 'zod';
import { formatFraction, type DoctorCheck } from './devices.ts';

/** By AMD's names: the bits of activations and of weights, or 8 and 8 with scales that are powers of two. */
export const qdqFormatSchema = z.enum(['a8w8', 'a16w8', 'xint8']);
export type QdqFormat = z.infer<typeof qdqFormatSchema>;

/** ResNet-50, whose weights round badly, differs by 28%. */
export const DEFAULT_QDQ_TOLERANCE = 0.35;
export const LEAST_EXAMPLES = 4;

export const QUANTIZE_REMEDY =
  'Make a quantised copy from example inputs: with "Quantise for an NPU" on the model\'s page, or "stagecoach quantize MODEL EXAMPLES".';

/** What a quantised copy's manifest says of it. */
export const qdqFactsSchema = z.object({
  format: qdqFormatSchema,
  /** The largest difference from the original in the check, as a share of an output's largest value. */
  largest_error: z.number().nonnegative(),
});

/** One stage of the copy on one NPU. */
export interface NpuCheck extends DoctorCheck {
  readonly device_name: string;
}

export interface QdqReport {
  /** Of the copy. */
  readonly name: string;
  readonly id: string;
  readonly format: QdqFormat;
  /** How many examples gave the ranges, and how many others checked the copy. */
  readonly calibrated_on: number;
  readonly checked_on: number;
  /** Of the worst output: its root-mean-square difference from the original's, over that one's standard deviation. */
  readonly error: number;
  /** For a task with labels: the share of the copy's best labels that are the original's. */
  readonly same_labels: number | null;
  readonly npus: readonly NpuCheck[];
  readonly notes: readonly string[];
}

export const qdqOrderSchema = z.object({
  model: z.string().min(1),
  /** Absolute paths of folders, files, `.txt` and `.jsonl` lists, or `upload:ID[/NAME]`. */
  examples: z.array(z.string().min(1)).min(1),
  /** For the copy. It never replaces another model. */
  name: z.string().optional(),
  format: qdqFormatSchema.optional(),
  tolerance: z.number().min(0).max(1).optional(),
});
export type QdqOrder = z.infer<typeof qdqOrderSchema>;

export function formatDifference(error: number): string {
  return error < 0.001 ? 'under 0.1%' : formatFraction(error, 'ceil');
}

/** A report as sentences. The NPUs that have refused the copy are left out. */
export function describeQdq(report: QdqReport): string[] {
  const { format, error, same_labels: same, npus, notes } = report;
  const labels =
    same === null ? '' : `, and ${formatFraction(same)} of its best labels are the same`;
  return [
    `It is ${format}, with ranges from ${report.calibrated_on} examples. On ${report.checked_on} more, ` +
      `its results differ from the original's by ${formatDifference(error)}${labels}.`,
    ...npus.flatMap(({ passed, device_name: name, stage, fraction_on_target: fraction }) =>
      passed
        ? `${name} takes ${formatFraction(fraction ?? 0)} of the operations of "${stage}", and has passed the gate.`
        : [],
    ),
    ...notes,
  ];
}
