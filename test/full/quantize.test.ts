// Quantised copies of tiny graphs, from the examples that owners have.
import fs from 'node:fs';
import path from 'node:path';
import { afterAll, expect, onTestFinished, test } from 'vitest';
import { inlineTensor } from '../../src/main/models/nodes.ts';
import { encodeNpy } from '../../src/shared/tensor-saving.ts';
import { numbersOf, tensorOf } from '../../src/shared/tensor-values.ts';
import { orSkip } from '../support/available.ts';
import { launchChromium } from '../support/browser.ts';
import { PICTURE, smallCnn, stackOf, storedGraph } from '../support/calibration.ts';
import { failure, json, stagecoach } from '../support/cli.ts';
import { folderWith, newFolder } from '../support/folders.ts';
import { nodes, scalar, weight } from '../support/graph-text.ts';
import { dense, onnx, randomTensor, stockOutputs, X } from '../support/graphs.ts';
import { openHost, startHost } from '../support/host.ts';
import { difference } from '../support/in-stages.ts';
import { operate } from '../support/page.ts';
import { colourClassifier, plainPicture } from '../support/pictures.ts';
import { inputsOf, statelessFiles } from '../support/tiny-stateless.ts';
import { virtualNpu } from '../support/virtual-npu.ts';

const shared = await startHost({ device: 'cpu' });
afterAll(shared.close);
const { call, host } = shared;

const add = (name: string, files: Parameters<typeof folderWith>[0], more = {}) =>
  call('add', { source: folderWith(files), name, ...more });
const outputsOf = async (model: string, inputs) => (await call('run', { model, inputs })).outputs;
const operatorsOf = async (name: string) =>
  new Set((await storedGraph(shared, name)).node.map(({ opType }) => opType));
const stored = () => fs.readdirSync(host.store.blobs.folder).sort();

/** Its logits are the means of the red, the green and the blue. */
const colourModel = () => ({
  ...colourClassifier(),
  'model.onnx': onnx(
    { pixel_values: ['float32', ['batch', 3, 'height', 'width']] },
    { logits: ['float32', ['batch', 3]] },
    nodes(`mixed = Conv pixel_values same
           means = GlobalAveragePool mixed
           logits = Flatten means`),
    [inlineTensor(tensorOf('same', 'float32', [3, 3, 1, 1], [1, 0, 0, 0, 1, 0, 0, 0, 1]))],
  ),
});

async function colourPictures(others = {}) {
  const colours = ['red', 'lime', 'blue', 'orange', 'navy', 'green', 'maroon', 'skyblue'];
  const files = colours.map(async (one) => [
    `${one}.png`,
    await plainPicture(one).png().toBuffer(),
  ]);
  return folderWith({ ...Object.fromEntries(await Promise.all(files)), ...others }, 'photos');
}

test('a classifier is quantised from a folder of pictures into a private copy, and stays as it is', async () => {
  const before = await add('colours', colourModel(), { private: false });
  const folder = await colourPictures({ 'readme.md': 'My photos', 'Thumbs.db': '' });
  const report = await call('quantize', { model: 'colours', examples: [folder] });
  expect(report).toMatchObject({ name: 'colours-a8w8', calibrated_on: 6, checked_on: 2 });
  expect(report.error).toBeLessThan(0.01);
  expect(report.same_labels).toBe(1);
  expect(report.notes[0]).toMatch(/1 of 9 examples could not be used. "readme.md"/);
  const models = await call('models', {});
  expect(models.find(({ name }) => name === 'colours')).toMatchObject({
    id: before.id,
    private: false,
  });
  expect(models.find(({ name }) => name === report.name)).toMatchObject({
    private: true,
    qdq: 'a8w8',
  });
  const inputs = [await plainPicture('#1030e0').png().toBuffer()];
  const { results } = await call('task', { model: report.name, inputs });
  expect(results[0][0].label).toBe('blue');
  expect(await operatorsOf(report.name)).toContain('QuantizeLinear');
  await expect(call('quantize', { model: report.name, examples: [folder] })).rejects.toMatchObject({
    code: 'weight_format_unsupported',
  });
});

test('an encoder that was measured without padding still ignores padding', async () => {
  await add('bert', statelessFiles('bert'));
  const padded = inputsOf('bert');
  const mask = padded.find(({ name }) => name === 'attention_mask')!;
  expect(numbersOf(mask)).toContain(0);
  const files = Array.from({ length: 16 }, (_, seed) => {
    const ids = Array.from({ length: 4 + (seed % 5) }, (_, at) => (seed * 7 + at * 13) % 29);
    const rows = {
      input_ids: ids,
      attention_mask: ids.map(() => 1),
      token_type_ids: ids.map((_, at) => at % 2),
    };
    return [`${seed}.json`, Object.fromEntries(padded.map(({ name }) => [name, [rows[name]]]))];
  });
  const examples = [folderWith(Object.fromEntries(files))];
  const { name, format } = await call('quantize', { model: 'bert', examples });
  expect(format).toBe('a16w8');
  const right = await outputsOf('bert', padded);
  const ones = tensorOf(mask.name, 'int64', mask.shape, numbersOf(mask).fill(1));
  const unmasked = await outputsOf(
    'bert',
    padded.map((one) => (one === mask ? ones : one)),
  );
  const error = difference(await outputsOf(name, padded), right);
  expect(error).toBeLessThan(0.03);
  expect(difference(unmasked, right)).toBeGreaterThan(3 * error);
});

test("xint8 has the form of AMD's first NPUs, with batch norms folded away", async () => {
  await add('resnet', statelessFiles('resnet-classes'));
  const [{ shape }] = inputsOf('resnet-classes');
  const examples = [stackOf(12, shape.slice(1), 4)];
  const { name } = await call('quantize', { model: 'resnet', examples, format: 'xint8' });
  expect(await operatorsOf('resnet')).toContain('BatchNormalization');
  expect(await operatorsOf(name)).not.toContain('BatchNormalization');
  const { node, initializer } = await storedGraph(shared, name);
  const constant = (tensor: string) => initializer.find((one) => one.name === tensor);
  const pairs = node.filter(({ opType }) => opType === 'DequantizeLinear');
  expect(pairs.length).toBeGreaterThan(20);
  for (const { domain, input, output } of pairs) {
    const [levels, scale, zero] = input.map(constant);
    expect(domain).toBe('');
    expect(Math.log2(Buffer.from(scale!.rawData).readFloatLE()) % 1).toBeCloseTo(0, 9);
    const isWeight = levels && node.find((one) => one.input.includes(output[0]))!.opType !== 'Add';
    // Weights and biases are int8, and activations uint8 around 128.
    expect([zero!.dataType, ...zero!.rawData]).toEqual(isWeight ? [3, 0] : [2, 128]);
  }
});

test('a spelt-out norm and GELU become one node each, in a graph of an old operator set', async () => {
  const axes = { axes: [-1n] };
  const model = onnx(
    { x: ['float32', ['batch', 64]], w: ['float32', [64, 64]] },
    { y: ['float32', ['batch', 64]] },
    nodes(
      `product = MatMul x w
       mean = ReduceMean product
       centred = Sub product mean
       squares = Pow centred two
       variance = ReduceMean squares
       safe = Add variance epsilon
       deviation = Sqrt safe
       normed = Div centred deviation
       scaled = Mul normed gain
       shifted = Add scaled shift
       inner = Div shifted root
       erf = Erf inner
       gate = Add erf one
       gated = Mul shifted gate
       y = Mul gated half`,
      { mean: axes, variance: axes },
    ),
    [
      ...[weight('w', 64, 64), weight('gain', 64), weight('shift', 64)],
      ...Object.entries({ two: 2, epsilon: 1e-5, root: Math.SQRT2, one: 1, half: 0.5 }).map(
        ([name, value]) => scalar(name, value),
      ),
    ],
  );
  // The operator set's number is the last 18 among the model's bytes.
  model[model.lastIndexOf(18)] = 11;
  await add('old', { 'model.onnx': model });
  const { name } = await call('quantize', { model: 'old', examples: [stackOf(16, [64])] });
  expect([...(await operatorsOf(name))].sort()).toEqual(
    'DequantizeLinear Gelu LayerNormalization MatMul QuantizeLinear'.split(' '),
  );
  expect(difference(await outputsOf(name, [X]), await stockOutputs(model, [X]))).toBeLessThan(0.02);
});

test('each stage of a stage graph is quantised, but for one that stays on the CPU', async () => {
  const stages = {
    first: { graph: 'a.onnx' },
    second: { graph: 'a.onnx' },
    last: { graph: 'a.onnx', devices: ['cpu'] },
  };
  const edges = ['input.x first.x', 'first.y second.x', 'second.y last.x', 'last.y output.y']
    .map((edge) => edge.split(' '))
    .map(([from, to]) => ({ from, to }));
  await add('chain', { 'a.onnx': dense(), 'stagecoach.json': { version: 1, stages, edges } });
  const files = [1, 2, 3, 4].map((seed) => [
    `${seed}.npy`,
    Buffer.concat(encodeNpy(randomTensor('', [8, 64], seed))),
  ]);
  const examples = [folderWith(Object.fromEntries(files))];
  const { name } = await call('quantize', { model: 'chain', examples });
  const [before, after] = await Promise.all(['chain', name].map((one) => host.store.model(one)));
  const isChanged = after.manifest.blocks.map(
    ({ graph }, index) => graph.hash !== before.manifest.blocks[index].graph.hash,
  );
  expect(isChanged).toEqual([true, true, false]);
  expect(difference(await outputsOf(name, [X]), await outputsOf('chain', [X]))).toBeLessThan(0.02);
});

test('nothing is added or left behind if the copy is too far off, the examples are wrong, or the owner cancels', async () => {
  await add('cnn', { 'model.onnx': smallCnn() });
  const before = stored();
  const quantize = (more: object, options?: object) =>
    call('quantize', { model: 'cnn', examples: [stackOf(8, PICTURE)], ...more }, options);
  await expect(quantize({ tolerance: 1e-4 })).rejects.toThrow(
    /by [\d.]+% as a8w8 and by [\d.]+% as a16w8/,
  );
  await expect(quantize({ examples: [stackOf(3, PICTURE)] })).rejects.toThrow(
    /at least 4 examples, and got 3/,
  );
  await expect(quantize({ examples: [stackOf(8, [3, 9, 9])] })).rejects.toThrow(
    /got 0.*The input "x" is/,
  );
  await expect(quantize({ examples: [path.join(newFolder(), 'gone.npy')] })).rejects.toThrow(
    /no file or folder/,
  );
  await expect(quantize({ name: 'cnn' })).rejects.toThrow('"cnn" is in use.');
  const stop = new AbortController();
  const onEvent = ({ progress }) => progress.text.startsWith('Comparing') && stop.abort();
  await expect(quantize({}, { signal: stop.signal, onEvent })).rejects.toMatchObject({
    code: 'cancelled',
  });
  expect(stored()).toEqual(before);
  expect(host.ledger.reservations.filter(({ claim }) => claim.model?.startsWith('cnn'))).toEqual(
    [],
  );
});

test('the command adds a copy, and says how near it is', async () => {
  const home = newFolder();
  await json(home, 'add', folderWith({ 'model.onnx': smallCnn() }), '--name', 'cnn');
  const words = ['quantize', 'cnn', stackOf(8, PICTURE), '--device', 'cpu', '--format', 'a16w8'];
  const { stdout } = await stagecoach(home, [...words, '--name', 'small', '--tolerance', '5%']);
  expect(stdout).toMatch(
    /^Added small\.\nIt is a16w8, with ranges from 6 examples\. On 2 more, .* by (under )?[01]\.\d+%/,
  );
  expect(await failure(home, ...words, '--tolerance', '500%')).toMatchObject({
    message: expect.stringContaining('up to 100%'),
  });
});

test("an NPU's refusal leads to the card, whose work outlasts a reload and ends at that NPU's gate", async (context) => {
  const browser = await orSkip(context, launchChromium);
  onTestFinished(() => browser.close());
  const npu = await orSkip(context, () => virtualNpu({ decline: true }));
  const own = await openHost({
    first_start: false,
    device: 'npu',
    provider_library: [npu.library],
  });
  await own.call('add', { source: folderWith(colourModel()), name: 'colours' });
  const inputs = [await plainPicture('red').png().toBuffer()];
  await expect(own.call('task', { model: 'colours', inputs })).rejects.toMatchObject({
    remedy: expect.stringContaining('stagecoach quantize'),
  });
  const page = await browser.newPage();
  const ui = await operate(page);
  await page.goto(`${own.url}/#token=${own.home.identity().owner_token}`);
  const openModel = async () => {
    await ui.open('Models');
    await ui.card('On this PC').getByText('colours', { exact: true }).click();
  };
  await openModel();
  const card = ui.card('Quantise for an NPU');
  await ui.expectText(ui.card('Stages')).toContain('Quantise for an NPU');
  const folder = await colourPictures();
  await card.getByLabel('Tolerance, in percent').fill('lots');
  await ui.dropOn(card, folder);
  await ui.expectText(card).toContain('"lots" is not a percentage.');
  await card.getByLabel('Tolerance, in percent').fill('5');
  await ui.dropOn(card, folder);
  await expect.poll(async () => (await own.status()).jobs.length).toBe(1);
  await page.reload();
  await openModel();
  await ui
    .expectText(card)
    .toMatch(/Added colours-a8w8[^]*100% of its best labels[^]*can’t run on/);
  await ui.audit();
  await ui.button('Open the copy').click();
  await ui.heading('colours-a8w8').waitFor();
  expect(await card.count()).toBe(0);
  expect((await own.status()).batches).toEqual([]);
  expect(fs.readdirSync(own.home.path('tmp'))).toEqual([]);
});
