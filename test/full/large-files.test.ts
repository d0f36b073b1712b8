import fs from 'node:fs';
import path from 'node:path';
import { expect, test } from 'vitest';
import { externalFields } from '../../src/shared/onnx/walk.ts';
import { tensorOf } from '../../src/shared/tensor-values.ts';
import { folderWith } from '../support/folders.ts';
import { externalTensor, makeNode, onnx, plain, randomTensor } from '../support/graphs.ts';
import { openHost } from '../support/host.ts';

test('a weight of over 2 GiB that ends past 4 GiB is imported, cut and run', async () => {
  const [rows, offset] = [2 ** 27 + 1, 2 ** 31 + 16];
  const lastRow = randomTensor('table', [1, 4]);
  const table = {
    ...externalTensor(lastRow, ''),
    dims: [BigInt(rows), 4n],
    ...externalFields('table.bin', offset, rows * 16),
  };
  const nodes = [
    makeNode('Gather', ['table', 'row'], ['found']),
    makeNode('Identity', ['found'], ['table_row']),
  ];
  const folder = folderWith(
    {
      'big.onnx': onnx({ row: ['int64', [1]] }, { table_row: ['float32', [1, 4]] }, nodes, [table]),
    },
    'big',
  );
  const descriptor = fs.openSync(path.join(folder, 'table.bin'), 'w');
  fs.writeSync(descriptor, lastRow.data, 0, 16, offset + (rows - 1) * 16);
  fs.closeSync(descriptor);

  const { call } = await openHost({ stages: 2, memory: '100%' });
  expect((await call('add', { source: folder })).bytes).toBeGreaterThan(2 ** 31);
  const { outputs, stages } = await call('run', {
    model: 'big',
    inputs: [tensorOf('row', 'int64', [1], [rows - 1])],
  });
  expect(plain(outputs)).toEqual(plain([{ ...lastRow, name: 'table_row' }]));
  expect(stages).toHaveLength(2);
});
