import fs from 'node:fs';
import path from 'node:path';
import { StagecoachError } from '../../shared/errors.ts';
import { encodeNpy, fileStemFor } from '../../shared/tensor-saving.ts';
import { describeTensor } from '../../shared/tensor.ts';
import { describeStages } from './reports.ts';
import { runTask, type TaskOptions } from './run-task.ts';
import { withHost, type Context } from './session.ts';
import { table } from './terminal.ts';

/** Reads `[NAME=]FILE`. A path may hold an equals sign too. */
function parseInput(text: string): { name: string; file: string } {
  const split = fs.existsSync(text) ? -1 : text.indexOf('=');
  return { name: text.slice(0, Math.max(split, 0)), file: path.resolve(text.slice(split + 1)) };
}

const TENSOR_FILE = /\.(npy|npz|pb|json)$/i;

/** Texts, and files that hold no tensors, are for the model's task. */
export function run(context: Context, model: string, options: TaskOptions): Promise<void> {
  const { input, text, parameter, output } = options;
  if (text.length > 0 || (input.length > 0 && !input.some((file) => TENSOR_FILE.test(file))))
    return runTask(context, model, options);
  if (output !== undefined && parameter.length === 0)
    return runTensors(context, model, input, output);
  throw new StagecoachError(
    'invalid_request',
    parameter.length > 0
      ? 'A run on tensors takes no --parameter.'
      : 'A run on tensors needs --output DIR.',
    "For the model's task, give --text, or a picture or a sound as --input.",
  );
}

function runTensors(
  context: Context,
  model: string,
  inputs: readonly string[],
  folder: string,
): Promise<void> {
  return withHost(context, 'dial', async (call) => {
    const { outputs, stages } = await call('run', {
      model,
      path: path.resolve(model),
      inputs: inputs.map(parseInput),
    });
    await fs.promises.mkdir(folder, { recursive: true });
    const taken = new Set<string>();
    const written = outputs.map((tensor) => ({
      tensor,
      file: path.resolve(folder, `${fileStemFor(tensor.name, taken)}.npy`),
    }));
    for (const { tensor, file } of written) await fs.promises.writeFile(file, encodeNpy(tensor));
    context.terminal.result(
      {
        outputs: written.map(({ tensor: { name, dtype, shape }, file }) => ({
          name,
          file,
          dtype,
          shape,
        })),
        stages,
      },
      `${table(written.map(({ tensor, file }) => [tensor.name, describeTensor(tensor), file]))}\n\n${describeStages(stages)}`,
    );
  });
}
