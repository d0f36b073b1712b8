import path from 'node:path';
import { Option } from 'commander';
import { formatFraction } from '../../shared/devices.ts';
import {
  DEFAULT_QDQ_TOLERANCE,
  describeQdq,
  qdqFormatSchema,
  type QdqOrder,
  type QdqReport,
} from '../../shared/qdq.ts';
import { toFraction } from './devices.ts';
import { addFlags } from './flags.ts';
import type { CommandKit } from './kit.ts';

function describe(report: QdqReport): string {
  const refusals = report.npus.flatMap(({ refusal, device_name: name, stage }) =>
    refusal ? `"${stage}" can't run on ${name}. ${refusal.message} ${refusal.remedy}` : [],
  );
  return [`Added ${report.name}.`, ...describeQdq(report), ...refusals].join('\n');
}

export function addQuantizeCommand({ program, define, ask }: CommandKit): void {
  addFlags(
    define(
      program,
      'quantize <MODEL> <EXAMPLE...>',
      'add a copy of a graph that an NPU computes on integers; examples are as for batch, or tensors',
    ),
    'workers',
  )
    .option('--name <NAME>', 'what to call the copy; by default MODEL-FORMAT')
    .addOption(
      new Option('--format <FORMAT>', "by default what suits the graph and this PC's NPU").choices(
        qdqFormatSchema.options,
      ),
    )
    .option(
      '--tolerance <F>',
      `how far the copy's results may differ (default: ${formatFraction(DEFAULT_QDQ_TOLERANCE)})`,
      toFraction,
    )
    .action((model: string, given: string[], { name, format, tolerance }: Partial<QdqOrder>) => {
      const examples = given.map((file) => path.resolve(file));
      return ask('quantize', { model, examples, name, format, tolerance }, describe);
    });
}
