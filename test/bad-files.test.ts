import fs from 'node:fs';
import path from 'node:path';
import { fromBinary, toBinary } from '@bufbuild/protobuf';
import fc from 'fast-check';
import { zipSync } from 'fflate';
import { ModelProtoSchema, TensorProtoSchema } from 'onnx-buf';
import { create as createTar } from 'tar';
import { describe, expect, test } from 'vitest';
import { Home } from '../src/main/home/home.ts';
import { readSettings } from '../src/main/home/settings-file.ts';
import { Blobs } from '../src/main/models/blobs.ts';
import { architectureOf } from '../src/main/models/families/architecture.ts';
import { blobsOf, parseManifest } from '../src/main/models/manifest.ts';
import { inlineTensor } from '../src/main/models/nodes.ts';
import { checkPeerGraph, checkPeerManifest } from '../src/main/models/peer-graph.ts';
import { decodeModel } from '../src/main/models/serialization.ts';
import { openGguf } from '../src/main/models/sources/gguf/model.ts';
import { importModel } from '../src/main/models/sources/import-model.ts';
import { FolderFiles } from '../src/main/models/sources/model-files.ts';
import { readSafetensors } from '../src/main/models/sources/safetensors.ts';
import { stepsOfProcessor } from '../src/main/models/sources/tasks/image-processors.ts';
import { convertRows } from '../src/main/models/weights/native.ts';
import { readTensorFile } from '../src/main/models/tensor-files.ts';
import { preparePicture } from '../src/main/tasks/media/pictures/prepare.ts';
import { Encoder } from '../src/main/tasks/media/sound/encode.ts';
import { conversationSchema } from '../src/shared/conversations.ts';
import { asStagecoachError } from '../src/shared/errors.ts';
import { readModelFile } from '../src/shared/onnx/model-file.ts';
import { externalDataOf } from '../src/shared/onnx/walk.ts';
import { DEFAULT_SETTINGS } from '../src/shared/settings.ts';
import { encodeNpy } from '../src/shared/tensor-saving.ts';
import { byteCount, DTYPES, elementCount, tensorSchema, type Dtype } from '../src/shared/tensor.ts';
import { folderWith, newFolder, ROOT, SAMPLE } from './support/folders.ts';
import {
  dense,
  externalTensor,
  graph,
  makeNode,
  onnx,
  randomTensor,
  WEIGHT,
} from './support/graphs.ts';
import { importHere } from './support/import-here.ts';
import { damagedBytes, damagedJson, damagedMessage, runs } from './support/mutations.ts';
import { colourClassifier, inFolder, quarterDetector, quarters } from './support/pictures.ts';
import { intelFiles, pipelineFiles, qualcommFiles } from './support/pipelines.ts';
import { decoded, sampled, sweepAt } from './support/sounds.ts';
import { HYBRIDS, safetensors, tinyCheckpoint } from './support/tiny-checkpoint.ts';
import { fusedDecoder, unfusedDecoder } from './support/tiny-decoders.ts';
import { ggufFile, tinyGgufContents } from './support/tiny-gguf.ts';

/** What JavaScript itself says of a slip in our code. */
const SLIP =
  /Cannot read prop|is not a function|not iterable|Invalid (typed )?array length|call stack/;

/** Each input is read, or refused with a cause and a remedy. Unless both happen, the inputs are too tame or too wild. */
async function survives<Input>(
  count: number,
  inputs: fc.Arbitrary<Input>,
  read: (input: Input) => unknown,
) {
  const outcomes = new Set<string>();
  const property = fc.asyncProperty(inputs, async (input) => {
    try {
      await read(input);
      outcomes.add('read');
    } catch (error) {
      const { code, message, remedy } = asStagecoachError(error);
      if (code === 'internal_error' || SLIP.test(message) || remedy === '') throw error;
      outcomes.add('refused');
    }
  });
  await fc.assert(property, runs(count));
  expect(outcomes).toEqual(new Set(['read', 'refused']));
}

const scratch = newFolder();
function written(name: string, content: Uint8Array | string, folder = scratch) {
  fs.writeFileSync(path.join(folder, name), content);
  return path.join(folder, name);
}
const jsonBytes = (value: unknown) => Buffer.from(JSON.stringify(value));
const damagedText = (json: object) =>
  fc.oneof(damagedBytes(jsonBytes(json)), damagedJson(json).map(jsonBytes));
const hex = (bytes: Uint8Array) => Buffer.from(bytes).toString('hex');

const SMALL = {
  num_hidden_layers: 1,
  hidden_size: 32,
  intermediate_size: 32,
  num_attention_heads: 2,
  max_position_embeddings: 16,
};
const CHECKPOINT = tinyCheckpoint({ config: SMALL });

const anyTensor = fc
  .tuple(
    fc.constantFrom(...(Object.keys(DTYPES) as Dtype[])),
    fc.array(fc.nat(4), { maxLength: 4 }),
  )
  .chain(([dtype, shape]) => {
    const length = byteCount(dtype, shape);
    return fc
      .uint8Array({ minLength: length, maxLength: length })
      .map((data) => ({ name: 'x', dtype, shape, data }));
  });

test.each(['wav', 'flac', 'mp3', 'opus'] as const)(
  'a damaged %s file is read or refused',
  async (format) => {
    const encoder = await Encoder.open(format, 8000);
    const file = Buffer.concat([
      await encoder.add(sampled(sweepAt, 8000, 0.2)),
      await encoder.finish(),
    ]);
    const files = fc.oneof(
      damagedBytes(file),
      damagedBytes(file, 64),
      fc.constant(file.subarray(0, 20)),
    );
    await survives(40, files, decoded);
  },
);

test.each([
  ["Olive's", qualcommFiles(), 'iterator_0.onnx'],
  ['a sliding', pipelineFiles('sliding'), 'positions.onnx'],
  ["Intel's", intelFiles(), 'openvino_model.onnx'],
])('%s pipeline with a damaged config or graph is read or refused', async (_, files, graph) => {
  const changes = fc.oneof(
    damagedJson(files['genai_config.json']).map((json) => ({ 'genai_config.json': json })),
    damagedBytes(files[graph], 400).map((bytes) => ({ [graph]: bytes })),
  );
  await survives(40, changes, (change) => importHere(folderWith({ ...files, ...change })));
});

describe('tensor files', () => {
  const FORMATS = {
    'x.npy': (tensor) => Buffer.concat(encodeNpy(tensor)),
    'x.npz': (tensor) =>
      zipSync({ 'x.npy': Buffer.concat(encodeNpy(tensor)) }, { mtime: '2020-06-01' }),
    'x.pb': (tensor) => toBinary(TensorProtoSchema, inlineTensor(tensor)),
  } satisfies Record<string, (tensor: typeof WEIGHT) => Uint8Array>;
  const read = async (name: string, bytes: Uint8Array) => {
    const tensors = await readTensorFile(written(name, bytes), {});
    return tensors.map((tensor) => tensorSchema.parse(tensor));
  };

  test.each(Object.entries(FORMATS))('%s gives back any tensor', async (name, encode) => {
    const property = fc.asyncProperty(anyTensor, async (tensor) => {
      const [{ dtype, shape, data }] = await read(name, encode(tensor));
      expect([dtype, shape, hex(data)]).toEqual([tensor.dtype, tensor.shape, hex(tensor.data)]);
    });
    await fc.assert(property, runs(100));
  });

  test.each(Object.entries(FORMATS))('a damaged %s is whole or refused', (name, encode) =>
    survives(400, damagedBytes(encode(randomTensor('x', [2, 3]))), (bytes) => read(name, bytes)),
  );

  test('damaged JSON is whole or refused', () => {
    const json = {
      a: [
        [1, 2],
        [3, 4],
      ],
      b: { dtype: 'int64', shape: [2, 1], data: [5, 6] },
    };
    return survives(400, damagedText(json), (bytes) => read('x.json', bytes));
  });
});

describe('ONNX', () => {
  const branch = (name: string) =>
    graph({}, { [name]: ['float32', [2]] }, [makeNode('Relu', ['a'], [name])]);
  const BRANCHED = onnx(
    { x: ['float32', [2]], go: ['bool', []] },
    { y: ['float32', [2]] },
    [
      makeNode('Add', ['x', 'w'], ['a']),
      makeNode('If', ['go'], ['b'], { then_branch: branch('t'), else_branch: branch('e') }),
      makeNode('Cast', ['b'], ['c'], { to: 1n }),
      makeNode('MatMul', ['c', 'far'], ['y']),
    ],
    [inlineTensor(randomTensor('w', [2])), externalTensor({ ...WEIGHT, name: 'far' }, 'w.bin')],
  );
  const folder = folderWith({
    'w.bin': WEIGHT.data,
    'tokenizer.json': CHECKPOINT['tokenizer.json'],
  });
  const imported = (bytes: Uint8Array) => importHere(written('m.onnx', bytes, folder));

  test('both readers give back any graph, and the place of each large weight', async () => {
    const names = fc.array(fc.string({ unit: 'grapheme' }), { maxLength: 3 });
    const node = fc
      .tuple(names, names, fc.array(fc.bigInt(-(2n ** 63n), 2n ** 63n - 1n)))
      .map(([inputs, outputs, axes]) => makeNode('Op', inputs, outputs, { axes }));
    const sizes = fc.array(fc.integer({ min: 1000, max: 1050 }), { maxLength: 3 });
    const property = fc.asyncProperty(fc.array(node), sizes, async (nodes, lengths) => {
      const weights = lengths.map((length, index) => randomTensor(`w${index}`, [length], length));
      const bytes = onnx({}, {}, nodes, weights.map(inlineTensor));
      expect(hex(toBinary(ModelProtoSchema, await decodeModel(bytes)))).toBe(hex(bytes));
      const outline = readModelFile(written('any.onnx', bytes)).graph!;
      expect(hex(onnx({}, {}, outline.node))).toBe(hex(onnx({}, {}, nodes)));
      const found = outline.initializer.map((tensor) => {
        const place = externalDataOf(tensor);
        return hex(
          place ? bytes.subarray(place.offset, place.offset + place.length!) : tensor.rawData,
        );
      });
      expect(found).toEqual(weights.map(({ data }) => hex(data)));
    });
    await fc.assert(property, runs(100));
  });

  test('a damaged file imports or is refused', () =>
    survives(200, damagedBytes(BRANCHED), imported));

  test("a peer's damaged graph is admitted or refused", () => {
    const bytes = dense(inlineTensor(randomTensor('w', [2])));
    const inputs = fc.oneof(damagedBytes(bytes), damagedBytes(BRANCHED));
    return survives(1500, inputs, async (input) =>
      checkPeerGraph(await decodeModel(input), { weights: [], state: [] } as never),
    );
  });

  test.each([
    ['graph with branches', BRANCHED],
    ['fused decoder', fs.readFileSync(path.join(fusedDecoder(), 'model.onnx'))],
    ['unfused decoder', fs.readFileSync(path.join(unfusedDecoder(), 'model.onnx'))],
  ])('a %s that makes no sense imports or is refused', (_, bytes) => {
    const models = damagedMessage(fromBinary(ModelProtoSchema, new Uint8Array(bytes)));
    return survives(80, models, (model) => imported(toBinary(ModelProtoSchema, model)));
  });
});

describe('checkpoints', () => {
  async function valuesIn(bytes: Uint8Array) {
    const found: Record<string, { shape: number[]; values: Float32Array }> = {};
    for (const tensor of await readSafetensors(written('w.safetensors', bytes), 'w')) {
      const values: number[] = [];
      for await (const rows of tensor.pieces())
        values.push(...new Float32Array((await convertRows(rows, {})).data.buffer));
      expect(values).toHaveLength(elementCount(tensor.shape));
      found[tensor.name] = { shape: [...tensor.shape], values: Float32Array.from(values) };
    }
    return found;
  }
  // Small whole numbers are exact in every format.
  const weight = (shape: number[]) => ({
    shape,
    values: Float32Array.from({ length: elementCount(shape) }, (_, index) => index - 30),
  });

  test('safetensors gives back any weights', async () => {
    const shape = fc.array(fc.integer({ min: 1, max: 4 }), { maxLength: 3 });
    const weights = fc.dictionary(fc.stringMatching(/^[a-z.é"\\]{1,9}$/), shape.map(weight));
    const property = fc.asyncProperty(
      weights,
      fc.constantFrom('F32', 'F16', 'BF16'),
      async (given, dtype) => {
        expect(await valuesIn(safetensors(given, dtype))).toEqual(given);
      },
    );
    await fc.assert(property, runs(60));
  });

  test('a damaged safetensors file is whole or refused', () =>
    survives(400, damagedBytes(safetensors({ a: weight([2, 3]), b: weight([4]) })), valuesIn));

  test('a damaged config.json is read or refused', () =>
    survives(1000, damagedJson(CHECKPOINT['config.json']), architectureOf));

  test.each(Object.keys(HYBRIDS))('a damaged config.json of %s is read or refused', (name) =>
    survives(
      250,
      damagedJson(JSON.parse(JSON.stringify(tinyCheckpoint(HYBRIDS[name])['config.json']))),
      architectureOf,
    ),
  );

  test('a checkpoint with a damaged config or header imports or is refused', () => {
    const file = Buffer.from(CHECKPOINT['model.safetensors'] as Uint8Array);
    const changes = fc.oneof(
      damagedJson(CHECKPOINT['config.json']).map((json) => ({ 'config.json': json })),
      damagedBytes(file, 8 + file.readUInt32LE()).map((bytes) => ({ 'model.safetensors': bytes })),
    );
    return survives(80, changes, (change) =>
      importHere(folderWith({ ...CHECKPOINT, ...change }), { quantize: 'int4' }),
    );
  });
});

describe('GGUF files', () => {
  const contents = tinyGgufContents({ config: SMALL, isQuantized: true });
  const file = ggufFile(contents);
  const headerBytes = file.indexOf('output.weight', file.indexOf('output_norm')) + 50;
  // Without the vocabulary, which would get nearly all the damage.
  const wordless = ggufFile(contents, {
    'tokenizer.ggml.tokens': ['a'],
    'tokenizer.ggml.token_type': [1],
  });
  const lists = Object.entries(contents.metadata).map(([key, value]) => [
    key,
    Array.isArray(value) ? value.slice(-3) : value,
  ]);
  const settings = damagedJson(Object.fromEntries(lists)).map((metadata) =>
    ggufFile({ ...contents, metadata }),
  );
  const damaged = fc.oneof(
    damagedBytes(wordless, headerBytes - (file.length - wordless.length)),
    settings,
  );

  test('a damaged header is read or refused', () =>
    survives(600, damaged, (bytes) => {
      written('m.gguf', bytes);
      return openGguf(new FolderFiles(scratch), 'm.gguf');
    }));

  test('a damaged file imports or is refused', () =>
    survives(80, fc.oneof(damaged, damagedBytes(file, headerBytes)), (bytes) =>
      importHere(written('m.gguf', bytes)),
    ));
});

describe('manifests', () => {
  test.each([
    ['graph', () => path.join(folderWith({ 'm.onnx': dense() }), 'm.onnx')],
    ['stage graph', () => SAMPLE],
    ['language model', () => folderWith(CHECKPOINT)],
  ])(
    "a peer's %s is admitted whole, and when damaged is admitted or refused",
    async (_, source) => {
      const { id, manifest } = await importHere(source());
      const read = (bytes: Uint8Array) => checkPeerManifest(parseManifest(id, bytes));
      expect(read(jsonBytes(manifest))).toEqual(manifest);
      await survives(500, damagedText(manifest), (bytes) => blobsOf(read(bytes)));
    },
  );

  test('a damaged stagecoach.json imports or is refused', () => {
    const folder = folderWith({ 'a.onnx': dense(inlineTensor(randomTensor('w', [2]))) });
    const json = {
      version: 1,
      name: 'two',
      stages: {
        a: { graph: 'a.onnx', tolerance: 0.1, shapes: { rows: 2 } },
        b: { graph: 'a.onnx', devices: ['cpu'] },
      },
      edges: [
        { from: 'input.x', to: 'a.x' },
        { from: 'a.y', to: 'b.x' },
        { from: 'b.y', to: 'output.y' },
      ],
    };
    return survives(200, damagedText(json), (bytes) =>
      importHere(written('stagecoach.json', bytes, folder)),
    );
  });
});

describe('a damaged archive gives the very same model, or is refused', () => {
  test.each([0, 6] as const)('a zip of level %i', async (level) => {
    const zip = zipSync(
      { 'in/m.onnx': dense(inlineTensor(randomTensor('w', [64]))) },
      { level, mtime: '2020-06-01' },
    );
    const { id } = await importHere(written('m.zip', zip));
    await survives(150, damagedBytes(zip), async (bytes) => {
      expect((await importHere(written('m.zip', bytes))).id).toBe(id);
    });
  });

  test("a shard's tar", async () => {
    const cwd = newFolder();
    const request = { source: folderWith(CHECKPOINT), stagingFolder: cwd, downloadFolder: cwd };
    const { id } = await importModel(request, () => {});
    const blobs = blobsOf(parseManifest(id, await new Blobs(path.join(cwd, 'blobs')).read(id)));
    written(
      'shard.json',
      jsonBytes({ version: 1, model: 'm', id, shard_start: 0, shard_end: 0 }),
      cwd,
    );
    const names = [
      'shard.json',
      ...[id, ...blobs.map(({ hash }) => hash)].map((hash) => `blobs/${hash}`),
    ];
    const tar = createTar(
      { cwd, sync: true, portable: true, noMtime: true },
      names,
    ).read() as Buffer;
    await survives(100, damagedBytes(tar, 2048), async (bytes) => {
      expect((await importHere(written('m.tar', bytes))).id).toBe(id);
    });
  });
});

describe('pictures', () => {
  const PORTS = { input: 'x', dtype: 'float32', channels_last: false } as const;
  const PROCESSOR = {
    size: { shortest_edge: 16 },
    crop_pct: 0.875,
    resample: 3,
    image_mean: [0.4, 0.5, 0.6],
    rescale_factor: 0.004,
  };

  test.for(['jpeg', 'png', 'webp'] as const)(
    'a damaged %s is prepared or refused',
    async (format) => {
      const file = await quarters(32, 16)
        .withMetadata({ orientation: 6 })
        .toFormat(format)
        .toBuffer();
      const preparation = { ...stepsOfProcessor(PROCESSOR, 'resnet'), ...PORTS };
      await survives(100, damagedBytes(file), async (source) => {
        const [tensor] = (await preparePicture({ source, preparation })).tensors;
        expect(tensorSchema.parse(tensor).shape).toEqual([1, 3, 16, 16]);
      });
    },
  );

  test("a whole job's damaged manifest and processor are imported or refused", () => {
    const source = folderWith({
      ...inFolder('find', quarterDetector()),
      ...inFolder('name', colourClassifier()),
    });
    const name = {
      graph: 'name/model.onnx',
      for_each: 'find',
      only: ['left'],
      as: 'kind',
      top_k: 2,
    };
    const files = {
      manifest: { version: 1, stages: { find: { graph: 'find/model.onnx' }, name } },
      processor: { image_processor_type: 'ConvNextImageProcessor', ...PROCESSOR },
    };
    return survives(40, damagedJson(files), ({ manifest = {}, processor = {} }) => {
      written('stagecoach.json', JSON.stringify(manifest), source);
      written('name/preprocessor_config.json', JSON.stringify(processor), source);
      return importHere(source);
    });
  });
});

describe("a home's files", () => {
  const home = new Home(newFolder());

  test('damaged settings are read or refused', () =>
    survives(500, damagedText(DEFAULT_SETTINGS), (bytes) => {
      written('settings.json', bytes, home.folder);
      readSettings(home);
    }));

  test('a damaged chat is read or refused', () => {
    const stored = path.join(
      ROOT,
      `test/fixtures/home-1/home/conversations/${'1'.repeat(32)}.json`,
    );
    return survives(300, damagedText(JSON.parse(fs.readFileSync(stored, 'utf8'))), (bytes) => {
      written('chat.json', bytes, home.folder);
      home.read('chat.json', conversationSchema);
    });
  });
});
