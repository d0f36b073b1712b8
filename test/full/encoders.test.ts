import fs from 'node:fs';
import path from 'node:path';
import { describe, expect, test } from 'vitest';
import { decodeNpy, encodeNpy } from '../../src/main/models/tensor-files/npy.ts';
import { tensorOf } from '../../src/shared/tensor-values.ts';
import { json } from '../support/cli.ts';
import { folderWith, newFolder } from '../support/folders.ts';
import { plain, stockOutputs } from '../support/graphs.ts';
import { hasHub, publishedFile } from '../support/hub-models.ts';

const MINILM = 'Xenova/all-MiniLM-L6-v2';
const INPUTS = [
  tensorOf('input_ids', 'int64', [2, 5], [101, 7592, 2088, 999, 102, 101, 3586, 102, 0, 0]),
  tensorOf('attention_mask', 'int64', [2, 5], [1, 1, 1, 1, 1, 1, 1, 1, 0, 0]),
  tensorOf('token_type_ids', 'int64', [2, 5], Array(10).fill(0)),
];

describe.runIf(hasHub)(MINILM, () => {
  test.each(['onnx/model.onnx', 'onnx/model_quantized.onnx'])(
    "%s gives the stock binding's output through run",
    async (name) => {
      const file = await publishedFile(MINILM, name);
      const folder = folderWith(
        Object.fromEntries(
          INPUTS.map((tensor) => [`${tensor.name}.npy`, Buffer.concat(encodeNpy(tensor))]),
        ),
      );
      const inputs = INPUTS.map((tensor) => path.join(folder, `${tensor.name}.npy`));
      const { outputs } = await json(
        newFolder(),
        'run',
        file,
        '--input',
        ...inputs,
        '--output',
        newFolder(),
      );
      const tensors = outputs.map((output) => decodeNpy(output.name, fs.readFileSync(output.file)));
      expect(plain(tensors)).toEqual(plain(await stockOutputs(file, INPUTS)));
    },
  );
});
