// Writes resources/sample, a stage graph that finds the edges in a picture, and a picture for it:
//   npx tsx scripts/make-sample.ts
import fs from 'node:fs';
import { create, toBinary } from '@bufbuild/protobuf';
import { ModelProtoSchema, type NodeProto, type ValueInfoProto } from 'onnx-buf';
import { inlineTensor, makeNode } from '../src/main/models/nodes.ts';
import { declare } from '../src/main/models/ports.ts';
import { packagePath } from '../src/main/programs/installation.ts';
import { encodeNpy } from '../src/shared/tensor-saving.ts';
import { tensorOf } from '../src/shared/tensor-values.ts';
import { DTYPES, type Tensor } from '../src/shared/tensor.ts';

const FLOAT = DTYPES.float32.onnx;
const BYTE = DTYPES.uint8.onnx;
const PICTURE_SIZE = 96;

function write(name: string, content: Uint8Array | string): void {
  fs.mkdirSync(packagePath('resources', 'sample'), { recursive: true });
  fs.writeFileSync(packagePath('resources', 'sample', name), content);
}

function writeGraph(
  name: string,
  input: ValueInfoProto[],
  output: ValueInfoProto,
  constants: Tensor[],
  node: NodeProto[],
): void {
  const graph = { name, input, output: [output], initializer: constants.map(inlineTensor), node };
  const model = create(ModelProtoSchema, { irVersion: 8n, opsetImport: [{ version: 17n }], graph });
  write(`${name}.onnx`, toBinary(ModelProtoSchema, model));
}

const plane = (name: string): ValueInfoProto => declare(name, FLOAT, [1, 1, 'height', 'width']);
const planeAxes = tensorOf('axes', 'int64', [2], [0, 1]);

writeGraph(
  'grey',
  [declare('picture', BYTE, ['height', 'width', 3])],
  plane('grey'),
  [tensorOf('luma', 'float32', [3], [0.299, 0.587, 0.114]), planeAxes],
  [
    makeNode('Cast', ['picture'], ['colours'], { to: BigInt(FLOAT) }),
    makeNode('MatMul', ['colours', 'luma'], ['brightness']),
    makeNode('Unsqueeze', ['brightness', 'axes'], ['grey']),
  ],
);

const SOBEL = { across: [-1, 0, 1, -2, 0, 2, -1, 0, 1], down: [-1, -2, -1, 0, 0, 0, 1, 2, 1] };
for (const [name, kernel] of Object.entries(SOBEL)) {
  writeGraph(
    name,
    [plane('grey')],
    plane('slope'),
    [tensorOf('kernel', 'float32', [1, 1, 3, 3], kernel)],
    [makeNode('Conv', ['grey', 'kernel'], ['slope'], { pads: [1n, 1n, 1n, 1n] })],
  );
}

writeGraph(
  'combine',
  [plane('across'), plane('down')],
  declare('edges', BYTE, ['height', 'width']),
  [tensorOf('white', 'float32', [], [255]), planeAxes],
  [
    makeNode('Mul', ['across', 'across'], ['across_squared']),
    makeNode('Mul', ['down', 'down'], ['down_squared']),
    makeNode('Add', ['across_squared', 'down_squared'], ['squared']),
    makeNode('Sqrt', ['squared'], ['steepness']),
    makeNode('Min', ['steepness', 'white'], ['limited']),
    makeNode('Squeeze', ['limited', 'axes'], ['flat']),
    makeNode('Cast', ['flat'], ['edges'], { to: BigInt(BYTE) }),
  ],
);

const names = ['grey', 'across', 'down', 'combine'];
const edges = [
  ['input.picture', 'grey.picture'],
  ['grey.grey', 'across.grey'],
  ['grey.grey', 'down.grey'],
  ['across.slope', 'combine.across'],
  ['down.slope', 'combine.down'],
  ['combine.edges', 'output.edges'],
];
const manifest = {
  version: 1,
  name: 'find-edges',
  stages: Object.fromEntries(names.map((name) => [name, { graph: `${name}.onnx` }])),
  edges: edges.map(([from, to]) => ({ from, to })),
};
write('stagecoach.json', `${JSON.stringify(manifest, null, 2)}\n`);

// A yellow disc on dark blue.
const pixels = Array.from({ length: PICTURE_SIZE ** 2 }, (_, index) => {
  const [x, y] = [index % PICTURE_SIZE, Math.floor(index / PICTURE_SIZE)];
  const isInDisc = Math.hypot(x - PICTURE_SIZE / 2, y - PICTURE_SIZE / 2) < PICTURE_SIZE / 3;
  return isInDisc ? [250, 200, 40] : [0, 0, 60];
});
write(
  'picture.npy',
  Buffer.concat(encodeNpy(tensorOf('', 'uint8', [PICTURE_SIZE, PICTURE_SIZE, 3], pixels.flat()))),
);
