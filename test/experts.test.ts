// The layer of experts: on the runtime's operators and on our kernel, against plain loops; and in a model.
import fs from 'node:fs';
import { fromBinary } from '@bufbuild/protobuf';
import { ModelProtoSchema } from 'onnx-buf';
import { afterAll, describe, expect, test } from 'vitest';
import { Blobs, sha256 } from '../src/main/models/blobs.ts';
import { SMALL_DECODER, writeRandomCheckpoint } from '../src/main/models/families/random.ts';
import { composeFor, composeForKernels } from '../src/main/models/lower/for-device.ts';
import { withKernels } from '../src/main/models/lower/kernels.ts';
import { totalBytes } from '../src/main/models/manifest.ts';
import { inlineTensor, makeNode } from '../src/main/models/nodes.ts';
import { filesOfPart } from '../src/main/models/part.ts';
import { graphOf } from '../src/main/models/ports.ts';
import { encodeModel } from '../src/main/models/serialization.ts';
import { Spool } from '../src/main/models/weights/spool.ts';
import { preferenceOf } from '../src/main/stages/device-preference.ts';
import { instructionSet } from '../src/shared/kernel-library.ts';
import { DEFAULT_SETTINGS } from '../src/shared/settings.ts';
import { seededTensor } from '../src/shared/seeded.ts';
import { numbersOf, tensorOf } from '../src/shared/tensor-values.ts';
import { loadInto, startWorker } from './support/device-stage.ts';
import { expertLayer, FORMS } from './support/expert-layer.ts';
import { newFolder } from './support/folders.ts';
import { openLender, startHost } from './support/host.ts';
import { difference } from './support/in-stages.ts';
import { eventually, meddle } from './support/network.ts';

const blobs = new Blobs(newFolder());
const worker = await startWorker();
afterAll(() => worker.retire());

const operatorsOf = (model) => graphOf(model).node.map(({ opType }) => opType);
const inputOf = (width: number) => seededTensor('x', 'float32', [2, 10, width], -1, 1);
const load = async (model) =>
  loadInto(worker, blobs, { graphs: [await encodeModel(model)] } as never, {
    kernels: instructionSet(),
    intra_op_num_threads: 2,
  });

describe.each([
  ['softmax over all', 'none', 1e-5],
  ['renormalised', 'none', 1e-5],
  ['biased and clamped', 'none', 1e-5],
  ['GELU, with scales', 'none', 1e-5],
  ['softmax over all', 'int8', 0.03],
  ['biased and clamped', 'int8', 0.03],
  ['renormalised', 'int4', 0.25],
  ['GELU, with scales', ['Q4_K', 'Q4_K', 'Q6_K'], 0.03],
  ['biased and clamped', ['Q3_K', 'Q5_K', 'Q8_0'], 0.03],
  ['renormalised', ['Q8_0', 'F32', 'F32'], 0.03],
])('%s, in %s', (form, weights, most) => {
  test("gives the plain loops' numbers, as it is stored and on our kernel", async () => {
    const { model, width, plain } = await expertLayer(blobs, FORMS[form], weights);
    const x = inputOf(width);
    const all = numbersOf(x);
    const rows = Array.from({ length: 20 }, (_, row) => all.slice(row * width, (row + 1) * width));
    const expected = tensorOf('experts', 'float32', x.shape, rows.flatMap(plain));
    const stored = await (await load(model)).run([x]);
    expect(difference(stored, [expected])).toBeLessThan(most);

    const lowered = withKernels(model)?.model;
    if (weights === 'none' || !instructionSet()) return expect(weights !== 'none').toBe(!!lowered);
    expect(operatorsOf(lowered)).toEqual(['FusedMatMul', 'Experts']);
    const own = await (await load(lowered)).run([x]);
    expect(difference(own, [expected])).toBeLessThan(most);
    expect(difference(own, stored)).toBeLessThan(0.03);
  });
});

test("a large stack's scales wait on the disk, come back in order, and leave nothing behind", async () => {
  const own = new Blobs(newFolder());
  const spool = new Spool(own);
  const pieces = Array.from({ length: 50 }, (_, index) => Buffer.alloc(100_000, index));
  for (const piece of pieces) await spool.add(piece);
  const [waiting] = fs.readdirSync(own.folder);
  expect(fs.statSync(own.pathOf(waiting)).size).toBeGreaterThan(4e6);
  const { hash } = await own.write(spool.chunks());
  await spool.close();
  expect([hash, ...fs.readdirSync(own.folder)]).toEqual([sha256(Buffer.concat(pieces)), hash]);
});

describe.runIf(instructionSet())('a lying call', async () => {
  const form = { ...FORMS['biased and clamped'], scales: 'scales' };
  const { model, width } = await expertLayer(blobs, form, 'int8');
  const lie = seededTensor('lie', 'float32', [2, 10, 5], 0, 1);
  /** The last node gets other attributes, or a small tensor as one of its inputs. */
  function lying(honest, change: number | object) {
    const copy = structuredClone(honest);
    const node = graphOf(copy).node.at(-1)!;
    if (typeof change === 'number')
      node.input[change < 0 ? node.input.length + change : change] = 'lie';
    else {
      const kept = node.attribute.filter(({ name }) => !(name in change));
      node.attribute = [...kept, ...makeNode('', [], [], change as never).attribute];
    }
    graphOf(copy).initializer.push(inlineTensor(lie));
    return copy;
  }
  const ATTRIBUTES = [
    ...[{ count: 7n }, { count: 3n }, { count: 0n }, { chosen: 7n }, { chosen: -1n }],
    ...[{ gate_K: 4096n }, { up_N: 1n << 20n }, { down_N: (1n << 32n) + 64n }, { down_K: 32n }],
    ...[{ up_bits: 4n }, { gate_block_size: 0n }, { down_format: 13n }, { activation: 9n }],
  ];

  test('is left to the runtime', () => {
    const calls = [{ gate_pieces: 3n }, { has_bias: 0n }, { up_operator: 'Gemm' }];
    // The pieces, the biases and the scales.
    for (const change of [...ATTRIBUTES, ...calls, 2, 3, 4, 10, -2, -1])
      expect(
        withKernels(lying(model, change)),
        JSON.stringify(Object.keys(change)),
      ).toBeUndefined();
  });

  test('would be refused by the kernel too, whose worker lives on', async () => {
    const lowered = withKernels(model)!.model;
    // The norm, the residual, the logits, the shares' scales, a matrix's scales and a bias.
    for (const change of [...ATTRIBUTES, 1, 2, 3, 4, 6, -1]) {
      const ran = load(lying(lowered, change)).then((stage) => stage.run([inputOf(width)]));
      await expect(ran).rejects.toThrow(/out of range|do(es)? not (fit|have)/);
    }
    expect(await (await load(lowered)).run([inputOf(width)])).toHaveLength(1);
  });
});

describe('a model with experts', async () => {
  const source = newFolder();
  const sizes = {
    hidden_size: 64,
    num_experts: 16,
    num_experts_per_tok: 2,
    moe_intermediate_size: 64,
  };
  writeRandomCheckpoint(source, { ...SMALL_DECODER, ...sizes, model_type: 'qwen3_moe' });
  const a = await startHost({ speculation: false, prefix_cache: false });
  afterAll(() => a.close());
  await a.call('add', { source, name: 'moe', quantize: 'int8', private: false });
  const { id, manifest } = await a.host.store.model('moe');
  const layer = { start: 1, end: 2, context: 64, slots: 1 };
  const prompt = Array.from({ length: 70 }, (_, index) => (index * 37) % 1024);
  const ask = async () => {
    const request = { model: 'moe', input_ids: prompt, max_tokens: 12, ignore_eos: true };
    return (await a.call('chat', { ...request, temperature: 1, seed: 1 })).output_ids;
  };

  test('declares what it stores, and what a token reads of that', () => {
    const { experts, read_bytes: readBytes, footprint } = manifest.blocks[1];
    // Three matrices of 64 by 64, in bytes with a float32 scale for each 32.
    const expertBytes = 3 * 64 * 64 * (1 + 4 / 32);
    expect(experts).toEqual({ bytes: 16 * expertBytes, count: 16, chosen: 2 });
    const attentionBytes = 3 * 64 * 64 * (1 + 4 / 32);
    expect((readBytes - 2 * expertBytes) / attentionBytes).toBeGreaterThan(1);
    expect((readBytes - 2 * expertBytes) / attentionBytes).toBeLessThan(1.5);
    // The runtime copies no more of the experts than it is multiplying by.
    expect(footprint!.packed_bytes).toBeLessThan(4 * expertBytes);
  });

  test('stays on the CPU, where the experts of a layer are one node beside their router', async () => {
    expect(preferenceOf(manifest, layer, DEFAULT_SETTINGS).types).toEqual(['cpu']);
    const gpu = { ep: 'dml', type: 'gpu' } as const;
    await expect(composeFor(a.host.store.blobs, manifest, layer, gpu)).rejects.toThrow(/experts/);
    const { graphs } = (await composeForKernels(a.host.store.blobs, manifest, layer))!;
    const lowered = fromBinary(ModelProtoSchema, graphs[0]);
    expect(operatorsOf(lowered).slice(-4)).toEqual(['Attention', 'Linear', 'Linear', 'Experts']);
    expect(lowered.functions).toEqual([]);
  });

  test.runIf(instructionSet())(
    'gives the same text on lenders that fetch only their own layers, also when one is replaced',
    async () => {
      const alone = await ask();
      await a.call('unload', { model: 'moe' });
      Object.assign(a.host.settings.current, { max_layers: 0 });
      const lend = (name: string) => openLender(a, { name, max_layers: 2 });
      const lenders = { x: await lend('x'), y: await lend('y'), z: undefined as never };
      await eventually(() => a.lenders()).toHaveLength(2);
      const expectOwnLayers = async () => {
        const { stages } = await a.call('load', { model: 'moe' });
        const lent = stages.filter(({ peer }) => peer);
        for (const { peer, layers } of lent) {
          const files = filesOfPart(manifest, { start: layers![0] + 1, end: layers![1] + 1 });
          const stored = fs.readdirSync(lenders[peer!.name].home.path('blobs'));
          expect(new Set(stored)).toEqual(new Set([id, ...files.map(({ hash }) => hash)]));
          expect(totalBytes(files)).toBeGreaterThan(2 * manifest.blocks[1].experts!.bytes);
        }
        return lent.map(({ peer }) => peer!.name).sort();
      };
      expect(await expectOwnLayers()).toEqual(['x', 'y']);

      lenders.z = (await lend('z')) as never;
      await eventually(() => a.lenders()).toHaveLength(3);
      meddle(lenders.x, (_, count) => count === 5 && void lenders.x.call('pause', { minutes: 5 }));
      expect(await ask()).toEqual(alone);
      expect(await expectOwnLayers()).toEqual(['y', 'z']);
    },
  );
});
