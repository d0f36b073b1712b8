import fs from 'node:fs';
import path from 'node:path';
import { create, toBinary } from '@bufbuild/protobuf';
import { zipSync } from 'fflate';
import { ModelProtoSchema, TensorProtoSchema } from 'onnx-buf';
import { create as createTar } from 'tar';
import { parseManifest } from '../../src/main/models/manifest.ts';
import { inlineTensor, makeNode } from '../../src/main/models/nodes.ts';
import { decodeModel } from '../../src/main/models/serialization.ts';
import { readGgufHeader } from '../../src/main/models/sources/gguf/header.ts';
import { importModel } from '../../src/main/models/sources/import-model.ts';
import { FolderFiles } from '../../src/main/models/sources/model-files.ts';
import { readSafetensors } from '../../src/main/models/sources/safetensors.ts';
import { readTensorFile } from '../../src/main/models/tensor-files.ts';
import { readModelFile } from '../../src/shared/onnx/model-file.ts';
import { seededTensor } from '../../src/shared/seeded.ts';
import { encodeNpy } from '../../src/shared/tensor-saving.ts';
import { DTYPES, type Tensor } from '../../src/shared/tensor.ts';
import { ignore } from '../../src/shared/waiting.ts';
import { ggufBytes } from '../gguf-bytes.ts';
import { writeChatCheckpoint } from '../random-checkpoint.ts';
import { listOf, type Case } from './case.ts';

export function written(folder: string, name: string, content: Uint8Array | string): string {
  fs.writeFileSync(path.join(folder, name), content);
  return path.join(folder, name);
}

/** A chain of sums, each with a small weight of its own. */
function chainOf(count: number): Uint8Array {
  const port = (name: string): object => ({
    name,
    type: { value: { case: 'tensorType', value: { elemType: DTYPES.float32.onnx } } },
  });
  const graph = {
    name: 'chain',
    input: [port('h0')],
    output: [port(`h${count}`)],
    node: listOf(count, (index) => makeNode('Add', [`h${index}`, `w${index}`], [`h${index + 1}`])),
    initializer: listOf(count, (index) =>
      inlineTensor(seededTensor(`w${index}`, 'float32', [4], 0, 1)),
    ),
  };
  const model = create(ModelProtoSchema, { irVersion: 9n, opsetImport: [{ version: 17n }], graph });
  return toBinary(ModelProtoSchema, model);
}

/** Imports into a new folder, which then holds `blobs`. */
async function imported(source: string, folder: string): Promise<{ id: string; staged: string }> {
  const staged = fs.mkdtempSync(path.join(folder, 'staged-'));
  const request = { source, stagingFolder: staged, downloadFolder: staged, storeFolder: staged };
  return { id: (await importModel(request, ignore)).id, staged };
}

function checkpointOf(layers: number, folder: string): string {
  const checkpoint = path.join(folder, 'checkpoint');
  writeChatCheckpoint(checkpoint, layers);
  return checkpoint;
}

function picture(name: string, encode: (tensor: Tensor) => Uint8Array | string): Case {
  return (scale, folder) => {
    const tensor = seededTensor('x', 'uint8', [scale, 3, 224, 224], 0, 256);
    const file = written(folder, name, encode(tensor));
    return () => readTensorFile(file, {});
  };
}

const npy = (tensor: Tensor): Buffer => Buffer.concat(encodeNpy(tensor));

export const FILE_CASES: Record<string, Case> = {
  'An ONNX file of 2,000 nodes': (scale, folder) => {
    const file = written(folder, 'chain.onnx', chainOf(2000 * scale));
    return () => readModelFile(file);
  },
  "A peer's graph of 2,000 nodes": (scale) => {
    const bytes = chainOf(2000 * scale);
    return () => decodeModel(bytes);
  },
  'The import of a zip with 2,000 nodes': (scale, folder) => {
    const file = written(folder, 'chain.zip', zipSync({ 'chain.onnx': chainOf(2000 * scale) }));
    return () => imported(file, folder);
  },
  'The import of a stage graph of 6 stages': (scale, folder) => {
    written(folder, 'sum.onnx', chainOf(1));
    const names = listOf(6 * scale, (index) => `s${index}`);
    const stages = Object.fromEntries(names.map((name) => [name, { graph: 'sum.onnx' }]));
    const edges = [...names, 'output'].map((name, index) => ({
      from: index === 0 ? 'input.x' : `s${index - 1}.h1`,
      to: `${name}.h0`,
    }));
    const graph = JSON.stringify({ version: 1, name: 'sums', stages, edges });
    const file = written(folder, 'stagecoach.json', graph);
    return () => imported(file, folder);
  },
  'A safetensors header of 32 layers': (scale, folder) => {
    const file = path.join(checkpointOf(32 * scale, folder), 'model.safetensors');
    return () => readSafetensors(file, 'weights');
  },
  'A GGUF header of 50,000 tokens and 500 tensors': (scale, folder) => {
    const tokens = listOf(50_000 * scale, (index) => `token${index}`);
    const tensor = { shape: [8], type: 0, bytes: new Uint8Array(32) };
    const tensors = listOf(500 * scale, (index) => [`blk.${index}.norm`, tensor] as const);
    written(folder, 'model.gguf', ggufBytes({ tokens }, Object.fromEntries(tensors)));
    return async () => (await readGgufHeader(new FolderFiles(folder), 'model.gguf')).get('tokens');
  },
  'The import of a checkpoint of 16 layers': (scale, folder) => {
    const checkpoint = checkpointOf(16 * scale, folder);
    return () => imported(checkpoint, folder);
  },
  'A manifest of 16 layers': async (scale, folder) => {
    const { id, staged } = await imported(checkpointOf(16 * scale, folder), folder);
    const bytes = fs.readFileSync(path.join(staged, 'blobs', id));
    return () => parseManifest(id, bytes);
  },
  "The import of a shard's tar of 16 layers": async (scale, folder) => {
    const { id, staged } = await imported(checkpointOf(16 * scale, folder), folder);
    const index = { version: 1, model: 'm', id, shard_start: 0, shard_end: 16 * scale - 1 };
    written(staged, 'shard.json', JSON.stringify(index));
    const file = path.join(folder, 'shard.tar');
    await createTar({ cwd: staged, file, portable: true }, ['shard.json', 'blobs']);
    return () => imported(file, folder);
  },
  'A 224 by 224 picture as .npy': picture('x.npy', npy),
  'The same as .npz': picture('x.npz', (tensor) => zipSync({ 'x.npy': npy(tensor) })),
  'The same as .pb': picture('x.pb', (tensor) => toBinary(TensorProtoSchema, inlineTensor(tensor))),
  'The same as .json': picture('x.json', ({ data }) => JSON.stringify([...data])),
};
