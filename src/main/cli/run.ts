import fs from 'node:fs';
import path from 'node:path';
import { encodeNpy, fileStemFor } from '../../shared/tensor-saving.ts';
import { describeTensor } from '../../shared/tensor.ts';
import { describeStages } from './reports.ts';
import { withHost, type Context } from './session.ts';
import { table } from './terminal.ts';

/** Reads `[NAME=]FILE`. A path may hold an equals sign too. */
function parseInput(text: string): { name: string; file: string } {
  const split = fs.existsSync(text) ? -1 : text.indexOf('=');
  return { name: text.slice(0, Math.max(split, 0)), file: path.resolve(text.slice(split + 1)) };
}

export function run(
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
