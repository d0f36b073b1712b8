import fs from 'node:fs';
import path from 'node:path';
import OpenAI from 'openai';
import { beforeEach, describe, expect, test } from 'vitest';
import { decodeNpy } from '../../src/main/models/tensor-files.ts';
import { encodeNpy } from '../../src/shared/tensor-saving.ts';
import { tensorOf } from '../../src/shared/tensor-values.ts';
import { json } from '../support/cli.ts';
import { folderWith, newFolder } from '../support/folders.ts';
import { plain, stockOutputs } from '../support/graphs.ts';
import { openHost } from '../support/host.ts';
import { needsHub, publishedFile } from '../support/hub-models.ts';
import { expectSameInStages } from '../support/in-stages.ts';
import { REFERENCE } from '../support/reference.ts';

const MINILM = 'Xenova/all-MiniLM-L6-v2';
const INPUTS = [
  tensorOf('input_ids', 'int64', [2, 5], [101, 7592, 2088, 999, 102, 101, 3586, 102, 0, 0]),
  tensorOf('attention_mask', 'int64', [2, 5], [1, 1, 1, 1, 1, 1, 1, 1, 0, 0]),
  tensorOf('token_type_ids', 'int64', [2, 5], Array(10).fill(0)),
];

describe(MINILM, () => {
  beforeEach(needsHub);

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

  test('gives the same output on one, two and three stages', async () => {
    const file = await publishedFile(MINILM, 'onnx/model.onnx');
    await expectSameInStages(file, INPUTS);
  });

  test("gives sentence-transformers' embeddings, also on two stages", async () => {
    const { call, url } = await openHost({ stages: 2 });
    expect(await call('add', { source: MINILM })).toMatchObject({
      embeds: true,
      notes: [expect.stringMatching(/^Of 2 graphs/)],
    });
    const client = new OpenAI({ baseURL: `${url}/v1`, apiKey: 'unused' });
    const { data } = await client.embeddings.create({
      model: 'all-MiniLM-L6-v2',
      input: REFERENCE.embeddings.map(({ text }) => text),
    });
    expect(data.map(({ embedding }) => embedding)).toEqual(
      REFERENCE.embeddings.map(({ vector }) => vector.map((value) => expect.closeTo(value, 5))),
    );
  });
});
