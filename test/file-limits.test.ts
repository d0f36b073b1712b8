import { execFile } from 'node:child_process';
import fs from 'node:fs';
import path from 'node:path';
import { promisify } from 'node:util';
import { gzipSync } from 'node:zlib';
import { toBinary } from '@bufbuild/protobuf';
import { BinaryWriter, WireType } from '@bufbuild/protobuf/wire';
import { zipSync } from 'fflate';
import {
  GraphProtoSchema,
  NodeProtoSchema,
  type GraphProto,
  type TypeProto_Tensor,
} from 'onnx-buf';
import { Header } from 'tar';
import { describe, expect, test } from 'vitest';
import { elementTypes } from '../src/main/models/cut/element-types.ts';
import { Flow } from '../src/main/models/cut/flow.ts';
import { findProjection } from '../src/main/models/cut/last-logits.ts';
import type { Manifest } from '../src/main/models/manifest.ts';
import { checkPeerManifest } from '../src/main/models/peer-graph.ts';
import { decodeModel } from '../src/main/models/serialization.ts';
import { proposeEdges } from '../src/main/models/sources/proposal.ts';
import { Program } from '../src/main/programs/program.ts';
import { StagecoachError } from '../src/shared/errors.ts';
import { Allowance } from '../src/shared/onnx/census.ts';
import { externalFields } from '../src/shared/onnx/walk.ts';
import { GIB, MIB } from '../src/shared/sizes.ts';
import { DTYPES } from '../src/shared/tensor.ts';
import { folderWith, newFolder, ROOT, SAMPLE } from './support/folders.ts';
import { dense, externalTensor, graph, makeNode, onnx, WEIGHT } from './support/graphs.ts';
import { importHere } from './support/import-here.ts';
import { tinyCheckpoint } from './support/tiny-checkpoint.ts';

const HEAP_MIB = 96;

const range = (length: number) => [...Array(length).keys()];
const file = (name: string, content: string | Uint8Array | object) =>
  path.join(folderWith({ [name]: content }), name);
const field = (number: number, bytes: Uint8Array) =>
  new BinaryWriter().tag(number, WireType.LengthDelimited).bytes(bytes).finish();
/** A model whose graph has these bytes. */
const modelOf = (...parts: Uint8Array[]) =>
  Buffer.concat([onnx({}, {}, []), field(7, Buffer.concat(parts))]);
const repeated = (bytes: number[], count: number) =>
  Buffer.alloc(bytes.length * count, Buffer.from(bytes));
const list = (item: string, count: number) => `[${`${item},`.repeat(count)}${item}]`;
const refusal = (message: RegExp) => ({
  code: expect.not.stringMatching('internal_error'),
  message: expect.stringMatching(message),
  remedy: expect.stringMatching(/\w/),
});

/** With a hole at its end, which takes no room on the disk. */
function sparse(name: string, start: Uint8Array | string, bytes: number) {
  const made = file(name, start);
  fs.truncateSync(made, bytes);
  return made;
}

function nested(depth: number, outputs = ['y']): GraphProto {
  const ports = Object.fromEntries(outputs.map((name) => [name, ['float32', null] as never]));
  const node =
    depth === 0
      ? makeNode('Split', ['x'], outputs)
      : makeNode('If', ['go'], outputs, { then_branch: nested(depth - 1, outputs) });
  const made = graph({}, ports, [node]);
  for (const output of made.output) output.type = undefined;
  return made;
}

function checkpoint(changes: Record<string, string | object>, config = {}) {
  const files = tinyCheckpoint({ config: { num_hidden_layers: 1 } });
  return folderWith({
    ...files,
    'config.json': { ...files['config.json'], ...config },
    ...changes,
  });
}

function withTensors(count: number, shape: number[], bytes: number) {
  const entry = { dtype: 'F16', shape, data_offsets: [0, bytes] };
  const header = Buffer.from(
    JSON.stringify(Object.fromEntries(range(count).map((index) => [`t${index}`, entry]))),
  );
  const length = Buffer.alloc(8);
  length.writeUInt32LE(header.length);
  return checkpoint({ 'model.safetensors': Buffer.concat([length, header, Buffer.alloc(bytes)]) });
}

function withRanges(count: number, step: number, changes = {}, length = WEIGHT.data.length) {
  const weights = range(count).map((index) => ({
    ...externalTensor({ ...WEIGHT, name: `w${index}` }, 'w.bin'),
    ...externalFields('w.bin', index * step, length),
    ...changes,
  }));
  return folderWith({
    'm.onnx': onnx({}, {}, [], weights),
    'w.bin': Buffer.alloc(length + count * step),
  });
}

function tarHeader(name: string, size: number) {
  const header = Buffer.alloc(512);
  new Header({ path: name, size, type: 'File', mode: 0o644 }).encode(header);
  return header;
}

/** It passes for a tar, by the name that its gzip header holds. */
function gzippedTar() {
  const packed = gzipSync(
    Buffer.concat([tarHeader('shard.json', MIB), Buffer.alloc(MIB + 1024, 'ab')]),
  );
  packed[3] = 8;
  return Buffer.concat([
    packed.subarray(0, 10),
    Buffer.from(`${'n'.repeat(247)}ustar\0`),
    packed.subarray(10),
  ]);
}

/** One entry, listed a hundred times. */
function overlappingZip() {
  const zip = Buffer.from(zipSync({ 'w.bin': WEIGHT.data }));
  const end = zip.subarray(-22);
  const entry = zip.subarray(end.readUInt32LE(16), -22);
  for (const offset of [8, 10]) end.writeUInt16LE(100, offset);
  end.writeUInt32LE(100 * entry.length, 12);
  return Buffer.concat([
    zip.subarray(0, end.readUInt32LE(16)),
    ...range(100).map(() => entry),
    end,
  ]);
}

const EMPTY_NODES = () => modelOf(repeated([0x0a, 0], 5_000_000));
const DEEP = () => modelOf(toBinary(GraphProtoSchema, nested(40)));
const emptyFiles = (count: number) =>
  zipSync(Object.fromEntries(range(count).map((index) => [`f${index}`, new Uint8Array()])), {
    level: 0,
  });

describe(`an import with a heap of ${HEAP_MIB} MiB refuses`, () => {
  test.each<[string, () => string, RegExp]>([
    ['five million empty nodes', () => file('m.onnx', EMPTY_NODES()), /over 1.0 GiB of memory/],
    ['forty subgraphs, one in another', () => file('m.onnx', DEEP()), /more than 100 messages/],
    [
      'a text of 3 GiB in a graph',
      () =>
        sparse(
          'm.onnx',
          new BinaryWriter()
            .tag(6, WireType.LengthDelimited)
            .uint32(3 * GIB)
            .finish(),
          3 * GIB + 6,
        ),
      /2 GiB or more/,
    ],
    [
      'a weight of negative size',
      () => withRanges(1, 0, { dims: [-1n] }),
      /"w0" has no usable shape/,
    ],
    ['weights that overlap', () => withRanges(100, 1), /overlap/],
    [
      'one list of integers many times',
      () => withRanges(1100, 0, { dataType: DTYPES.int64.onnx, dims: [131_072n] }, MIB),
      /lists of integers take over 1.0 GiB/,
    ],
    [
      'a config of a GiB',
      () => path.dirname(sparse('stagecoach.json', '{', GIB)),
      /the limit is 256 MiB/,
    ],
    [
      'a config of four million objects',
      () => checkpoint({ 'config.json': list('{}', 4e6) }),
      /more than 1048576 (values|arrays)/,
    ],
    [
      'a tokenizer that nests without end',
      () =>
        checkpoint({ 'tokenizer.json': `{"model":{"a":${'['.repeat(1e5)}${']'.repeat(1e5)}}}` }),
      /more than 128 deep/,
    ],
    ['heads of a billion', () => checkpoint({}, { head_dim: 2 ** 30 }), /"head_dim".*up to 4096/],
    [
      'rotary tables of 32 GiB',
      () => checkpoint({}, { head_dim: 1024, max_position_embeddings: 2 ** 24 }),
      /"max_position_embeddings".*up to 524288/,
    ],
    [
      'five thousand shards',
      () =>
        checkpoint({
          'model.safetensors.index.json': {
            weight_map: Object.fromEntries(range(5000).map((index) => [index, `s${index}`])),
          },
        }) + '/model.safetensors.index.json',
      /names 5000 files/,
    ],
    ['100,001 tensors', () => withTensors(100_001, [], 2), /the limit is 100000/],
    ['tensors that overlap', () => withTensors(100, [1024], 2048), /overlap/],
    ['an empty tensor with endless rows', () => withTensors(1, [0, 2 ** 50], 0), /no values/],
    ['a row of two million', () => withTensors(1, [1, 2e6], 4e6), /more than 1048576 values/],
    ['a zip of 20,001 files', () => file('m.zip', emptyFiles(20_001)), /the limit is 20000/],
    [
      'a zip of endless folders',
      () => file('m.zip', zipSync({ [`${'a/'.repeat(500)}m.onnx`]: dense() })),
      /more than 32 parts/,
    ],
    [
      'a zip whose entries overlap',
      () => file('m.zip', overlappingZip()),
      /more bytes than it has/,
    ],
    ['a tar that inflates', () => file('m.tar', gzippedTar()), /decompression ratio/],
    [
      'a tar of 200,001 files',
      () => file('m.tar', Buffer.alloc(512 * 200_001, tarHeader('f', 0))),
      /the limit is 200000/,
    ],
  ])('%s', async (_, source, message) => {
    const program = new Program({
      entry: 'models/sources/main.js',
      heapMib: HEAP_MIB,
      died: (how) => new StagecoachError('internal_error', how, ''),
    });
    const request = { source: source(), stagingFolder: newFolder(), downloadFolder: newFolder() };
    await expect(program.ask(request).finally(() => program.close())).rejects.toMatchObject(
      refusal(message),
    );
  });
});

describe(`a host's readers, with a heap of ${HEAP_MIB} MiB, refuse`, () => {
  const npy = (shape: string) =>
    `\x93NUMPY\x01\x00\x60\x00${`{'descr': '<f4', 'shape': (${shape})}`.padEnd(0x60)}`;
  test.each<[string, string, () => string, RegExp]>([
    [
      "five million nodes in a peer's graph",
      'graph',
      () => file('g', EMPTY_NODES()),
      /over 1.0 GiB of memory/,
    ],
    ['forty subgraphs there', 'graph', () => file('g', DEEP()), /more than 100 messages/],
    [
      "8 MiB of empty blocks in a peer's manifest",
      'manifest',
      () => file('m', `{"kind":"graph","blocks":${list('{}', 2.7e6)}}`),
      /more than 1048576 (values|arrays)/,
    ],
    [
      'fewer, at the first of them',
      'manifest',
      () => file('m', `{"kind":"graph","version":2,"blocks":${list('{}', 4e5)}}`),
      /"blocks.0.graph"/,
    ],
    [
      'settings of a GiB',
      'settings',
      () => sparse('settings.json', '{', GIB),
      /the limit is 256 MiB/,
    ],
    ['a .npy of 3 GiB', 'tensors', () => sparse('x.npy', '', 3 * GIB), /2 GiB or more/],
    [
      'a .npy whose header is all of it',
      'tensors',
      () => sparse('x.npy', Buffer.from('\x93NUMPY\x02\x00\x00\x00\x00\x08', 'latin1'), 129 * MIB),
      /header has over 64 KiB/,
    ],
    [
      'a .npy of an endless size',
      'tensors',
      () => file('x.npy', Buffer.from(npy(`0, ${'9'.repeat(30)}`), 'latin1')),
      /no usable shape/,
    ],
    [
      'a .npz of 5,000 arrays',
      'tensors',
      () => file('x.npz', emptyFiles(5000)),
      /the limit is 4096/,
    ],
    [
      'a .pb of forty million sizes',
      'tensors',
      () => file('x.pb', field(1, repeated([1], 4e7))),
      /over 1.0 GiB of memory/,
    ],
    [
      'JSON of seventeen million numbers',
      'tensors',
      () => file('x.json', list('0', 17e6)),
      /more than 16777216 values/,
    ],
  ])('%s', async (_, reader, source, message) => {
    const words = [
      `--max-old-space-size=${HEAP_MIB}`,
      path.join(ROOT, 'test/support/read-files-main.js'),
      reader,
      source(),
    ];
    const { stdout } = await promisify(execFile)(process.execPath, words);
    expect(JSON.parse(stdout)).toMatchObject(refusal(message));
  });
});

describe("a peer's model is refused", () => {
  test('with a node that only the runtime would see', async () => {
    const hidden = field(
      1,
      toBinary(NodeProtoSchema, makeNode('com.microsoft:EPContext', [], ['y'])),
    );
    // To the runtime this is a stray number, and a node follows. Taken for the graph's name, it swallows the node.
    const name = new BinaryWriter().tag(2, WireType.Varint).uint32(hidden.length).finish();
    await expect(decodeModel(modelOf(name, hidden))).rejects.toMatchObject(
      refusal(/the name of a GraphProto/),
    );
  });

  test('with graphs that are too large only together', async () => {
    const allowance = new Allowance();
    allowance.spend(GIB - 400_000);
    const bytes = modelOf(repeated([0x0a, 0], 1000));
    expect((await decodeModel(bytes, allowance)).graph!.node).toHaveLength(1000);
    await expect(decodeModel(bytes, allowance)).rejects.toMatchObject(refusal(/over 1.0 GiB/));
  });

  test('with a huge graph or example, a stage too few, or a cycle', async () => {
    const manifest = (await importHere(SAMPLE)).manifest as Extract<
      Manifest,
      { kind: 'stage_graph' }
    >;
    const check = (changes: object) => () => checkPeerManifest({ ...manifest, ...changes });
    const blocks = manifest.blocks.map((block) => ({
      ...block,
      graph: { ...block.graph, bytes: GIB },
    }));
    expect(check({ blocks })).toThrow(/over 1.0 GiB besides its weights/);
    const example = { ...manifest.blocks[0].graph, bytes: GIB + 1 };
    const stages = manifest.stages.map((stage) => ({ ...stage, example_inputs: example }));
    expect(check({ stages })).toThrow(/over 1.0 GiB besides its weights/);
    expect(check({ stages: manifest.stages.slice(1) })).toThrow(/stages for \d+ blocks/);
    const ports = [{ name: 't', dtype: null, shape: null }];
    const loop = {
      blocks: [{ ...manifest.blocks[0], inputs: ports, outputs: ports }],
      stages: [{ name: 'a' }],
      edges: [{ from: 'a.t', to: 'a.t' }],
    };
    expect(check(loop)).toThrow(/cycle/);
  });
});

// Done path by path, each of these would take years, or overflow the stack.
describe('within the limits', () => {
  test('the projection is found past sums that share their terms, and a cycle ends the search', () => {
    const sums = range(20_000).map((index) =>
      makeNode('Add', [`h${index}`, `h${index}`], [`h${index + 1}`]),
    );
    const search = (first: (typeof sums)[number]) => {
      const flow = new Flow(graph({}, {}, [first, ...sums]));
      return findProjection(flow, flow.descendants(['x']), 'h20000');
    };
    expect(search(makeNode('MatMul', ['x', 'w'], ['h0']))?.opType).toBe('MatMul');
    expect(search(makeNode('Add', ['x', 'h9'], ['h0']))).toBeUndefined();
  });

  test('types come out of thirty nested branches with four outputs each', () => {
    const types = elementTypes(nested(30, ['a', 'b', 'c', 'd']), () => DTYPES.float16.onnx);
    expect([...types.values()]).toEqual(Array(4).fill(DTYPES.float16.onnx));
  });

  test('edges are proposed for 64 stages that each pass on two tensors', () => {
    const ports = (index: number) =>
      ['a', 'b'].map((name) => ({ name: name + index, dtype: null, shape: null }));
    const stages = range(64).map((index) => ({
      name: `s${index}`,
      inputs: ports(index),
      outputs: ports(index + 1),
    }));
    const edges = proposeEdges(stages);
    expect(edges).toHaveLength(130);
    expect(edges).toContainEqual({ from: 's62.b63', to: 's63.b63' });
    expect(() =>
      proposeEdges([{ name: 's', inputs: range(2049).flatMap(ports), outputs: [] }]),
    ).toThrow(/up to 4096/);
  });

  test('a node with 150,000 inputs is traced, and the largest int64 is a free size', async () => {
    const nodes = [
      makeNode('Relu', ['x'], ['h']),
      makeNode('Sum', ['h', ...range(150_000).map((index) => `i${index}`)], ['y']),
    ];
    expect(new Flow(graph({}, {}, nodes)).ancestors(['y'])).toEqual(nodes);
    const free = graph({ x: ['float32', [1]] }, {}, []);
    Object.assign((free.input[0].type!.value.value as TypeProto_Tensor).shape!.dim[0].value, {
      value: 2n ** 63n - 1n,
    });
    const { manifest } = await importHere(
      file('m.onnx', modelOf(toBinary(GraphProtoSchema, free))),
    );
    expect(manifest).toMatchObject({ inputs: [{ name: 'x', shape: [null] }] });
  });

  test('weights may share one range', async () => {
    const { manifest } = await importHere(withRanges(100, 0));
    expect(manifest.blocks[0].weights).toEqual([
      { hash: expect.any(String), bytes: WEIGHT.data.length },
    ]);
  });
});
