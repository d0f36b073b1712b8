// Matrices in tiles. Those in GGUF's formats are made of the blocks that scripts/record-formats.py has drawn.
import fs from 'node:fs';
import type { Blobs } from '../../src/main/models/blobs.ts';
import { buildDecoder } from '../../src/main/models/layers/decoder.ts';
import { Graph, type Value } from '../../src/main/models/layers/graph.ts';
import { ggmlTypeOf } from '../../src/main/models/sources/gguf/ggml-types.ts';
import { storeKept } from '../../src/main/models/weights/kept.ts';
import { convertRows, roundRows } from '../../src/main/models/weights/native.ts';
import { ROUNDED_TYPES, type RoundedType } from '../../src/main/models/weights/quantize.ts';
import { SOURCE_TYPES, type SourceType } from '../../src/main/models/weights/source-tensor.ts';
import { TILED_TYPES } from '../../src/main/models/weights/tiles.ts';
import { seededRandom, seededTensor } from '../../src/shared/seeded.ts';
import { valuesOf } from '../../src/shared/tensor-values.ts';
import { bytesOf, elementCount } from '../../src/shared/tensor.ts';
import { folderWith } from './folders.ts';
import { ggufFile, tinyGgufContents } from './tiny-gguf.ts';

export const RECORDED: Record<string, { blocks: string; floats: string }> = JSON.parse(
  fs.readFileSync(new URL('../fixtures/weight-formats.json', import.meta.url), 'utf8'),
);

const BLOCKS = new Map<string, Uint8Array>(
  Object.entries(RECORDED).map(([type, { blocks }]) => [type, Buffer.from(blocks, 'base64')]),
);
for (const type of Object.keys(ROUNDED_TYPES) as RoundedType[]) {
  // Rows of different centres get different zero points.
  const values = valuesOf(seededTensor(type, 'float32', [24, 128], -0.1, 0.1)) as Float32Array;
  const bytes = bytesOf(values.map((value, at) => value + ((at >> 7) - 12) / 120));
  BLOCKS.set(
    type,
    (await roundRows({ type: 'F32', count: 24, width: 128, bytes }, type, {}))!.bytes,
  );
}

/** A source's tensor. Its pieces have five rows, so they never end with a tile. */
export function sourceTensor(name: string, type: SourceType, shape: readonly number[]) {
  const { weights, bytes: size } = SOURCE_TYPES[type];
  const [width, count] = [shape.at(-1)!, elementCount(shape.slice(0, -1))];
  const recorded = BLOCKS.get(type)!;
  const random = seededRandom(name);
  const block = () => {
    const start = size * Math.floor((random() * recorded.length) / size);
    return recorded.subarray(start, start + size);
  };
  const bytes =
    type === 'F32'
      ? seededTensor(name, 'float32', shape, -0.2, 0.2).data
      : Buffer.concat(Array.from({ length: (count * width) / weights }, block));
  async function* pieces() {
    for (let row = 0, rowBytes = bytes.length / count; row < count; row += 5) {
      const own = bytes.subarray(row * rowBytes, (row + 5) * rowBytes);
      yield { type, width, count: own.length / rowBytes, bytes: own };
    }
  }
  const floats = async () =>
    new Float32Array((await convertRows({ type, width, count, bytes }, {})).data.buffer);
  return { name, shape, bytes, pieces, floats };
}

/** What `describe` makes, with each tensor kept in the type that `typeOf` gives it; and their values. */
export async function keptModel(
  blobs: Blobs,
  describe: (graph: Graph) => Value,
  typeOf: (name: string) => SourceType,
) {
  const { tensors } = describe(new Graph('none', [])).graph;
  const [weights, values] = [new Map(), new Map<string, Float32Array>()];
  for (const [name, { stack = [name] }] of tensors) {
    if (stack[0] !== name) continue;
    const sources = stack.map((one) => {
      const spec = tensors.get(one)!;
      return {
        ...sourceTensor(one, spec.shape.length > 1 ? typeOf(one) : 'F32', spec.shape),
        spec,
      };
    });
    for (const source of sources) values.set(source.name, await source.floats());
    for (const [one, weight] of await storeKept(blobs, sources)) weights.set(one, weight);
  }
  const model = await buildDecoder(describe(new Graph('none', [], weights)), weights, blobs);
  return { model, values };
}

/** The folder of a Llama's GGUF file whose matrices go through all the types. Its embedding is Q6_K. */
export function mixedGguf() {
  const config = { hidden_size: 256, intermediate_size: 256, num_hidden_layers: 3 };
  const contents = tinyGgufContents({ config });
  const matrices = Object.entries(contents.tensors).filter(([, { shape }]) => shape.length > 1);
  const names = Array.from({ length: 40 }, (_, code) => ggmlTypeOf(code).name);
  const types = TILED_TYPES.filter((type) => names.includes(type));
  const tensors = matrices.map(([name, { shape }], index) => {
    const type = name.startsWith('token') ? 'Q6_K' : types[index % types.length];
    const { bytes } = sourceTensor(name, type, shape);
    return [name, { shape, type: names.indexOf(type), bytes }];
  });
  return folderWith({ 'mixed.gguf': ggufFile(contents, {}, Object.fromEntries(tensors)) }, 'mixed');
}
