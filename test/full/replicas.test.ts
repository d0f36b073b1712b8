import { setTimeout as sleep } from 'node:timers/promises';
import { expect, onTestFinished, test, vi } from 'vitest';
import { LocalStage } from '../../src/main/stages/local-stage.ts';
import {
  addEncoder,
  endOf,
  expectedLines,
  listOf,
  onRuns,
  pair,
  slowUntil,
  runBatch,
  sentences,
  startBatch,
} from '../support/batches.ts';
import { folderWith } from '../support/folders.ts';
import { openHost, openLender, type TestHost } from '../support/host.ts';
import { answer, eventually, givenTokens, killWorker, requester } from '../support/network.ts';
import { colourClassifier, inFolder, quarterDetector, quarters } from '../support/pictures.ts';
import { SHORT } from '../support/reference.ts';

const TEXTS = sentences(2000);
const list = () => [listOf(TEXTS.join('\n'))];

/** Like `slowUntil`, for the steps of a language model's layers. */
function slowStepsUntil({ host }: TestHost, isOver: () => boolean) {
  const { step } = LocalStage.prototype;
  const spy = vi.spyOn(LocalStage.prototype, 'step').mockImplementation(async function (
    this: LocalStage,
    ...given
  ) {
    if (this['spec'].host === host.stages && this.layout!.state.length > 0 && !isOver())
      await sleep(300);
    return step.apply(this, given);
  });
  onTestFinished(() => spy.mockRestore());
}

test.each([
  ['is lost', killWorker],
  ['pauses', (b: TestHost) => b.call('pause', { minutes: 1 })],
  ['hangs', () => {}],
])('a peer that comes is taken up, and when it %s its items are done again', async (_, upset) => {
  const a = await openHost();
  await addEncoder(a);
  const expected = await expectedLines(a, TEXTS);
  await a.call('network_create', {});
  let isUpset = false;
  slowUntil(a, () => isUpset);
  const batch = await startBatch(a, list());
  const b = await openLender(a);
  const seen = onRuns(b, async () => {
    if (seen.runs < 3) return;
    if (!isUpset) void upset(b);
    isUpset = true;
    await new Promise(() => {});
  });
  expect(await endOf(a, batch)).toMatchObject({ state: 'done', failed: 0, lines: expected });
  expect(isUpset).toBe(true);
});

test('a peer whose graph gives wrong results is dropped, and none of them stays in the output', async () => {
  const { a, b } = await pair({ spot_check: 30 });
  const expected = await expectedLines(a, TEXTS);
  const seen = onRuns(b, ([{ data }]) => seen.runs > 2 && data.fill(0));
  onRuns(a, () => (a.host.network.peers()[0].ban ? undefined : sleep(seen.runs > 0 ? 50 : 400)));
  const batch = await runBatch(a, [listOf(TEXTS.join('\n'))]);
  expect((await a.status()).peers[0].ban).toMatchObject({ dropped: true });
  expect(batch.lines).toEqual(expected);
});

test('a peer is not dropped for a graph that never gives the same twice', async () => {
  const { a, b } = await pair({ spot_check: 100 });
  const draw = ([{ data }]: readonly { data: Uint8Array }[]) =>
    data.set(new Uint8Array(Float32Array.from({ length: data.length / 4 }, Math.random).buffer));
  const seen = onRuns(b, draw);
  onRuns(a, (outputs) => (draw(outputs), sleep(seen.runs > 5 ? 0 : 400)));
  expect(await runBatch(a, list())).toMatchObject({ state: 'done', failed: 0 });
  expect([seen.runs > 5, (await a.status()).peers[0].ban]).toEqual([true, null]);
});

test('a stage graph gets a replica of all its stages, which pass their checks', async () => {
  const { a, b } = await pair({ spot_check: 100 });
  const stages = {
    find: { graph: 'find/model.onnx' },
    name: { graph: 'name/model.onnx', for_each: 'find', top_k: 1 },
  };
  const source = folderWith({
    ...inFolder('find', quarterDetector()),
    ...inFolder('name', colourClassifier()),
    'stagecoach.json': { version: 1, stages },
  });
  await a.call('add', { source, name: 'finder', private: false });
  const picture = await quarters().png().toBuffer();
  const { results } = await a.call('task', { model: 'finder', inputs: [picture] });
  const seen = onRuns(b, () => {});
  slowUntil(a, () => seen.runs > 0);
  const folder = folderWith(Object.fromEntries(sentences(100).map((name) => [name, picture])));
  const { lines } = await runBatch(a, [folder], { model: 'finder' });
  expect(lines.map(({ result }) => result)).toEqual(Array(100).fill(results[0]));
  expect(b.host.stages.list().map((stage) => stage.status().runs > 0)).toEqual([true, true]);
  expect((await a.status()).peers[0].ban).toBeNull();
});

test("a language model's batch is spread, with the same answers, and leaves a slot for requests", async () => {
  const a = await requester({ max_layers: null, parallel: 2 });
  const b = await openLender(a);
  const prompts = sentences(24).map((prompt) => ({ prompt }));
  const inputs = [listOf(prompts.map((line) => JSON.stringify(line)).join('\n'), 'x.jsonl')];
  const request = { model: 'tiny', parameters: { max_tokens: 6, temperature: 0 } };
  const alone = await runBatch(a, inputs, { ...request, share: false });
  expect(givenTokens(b)).toBe(0);

  let isOver = false;
  slowStepsUntil(a, () => isOver);
  const batch = await startBatch(a, inputs, request);
  await eventually(() => givenTokens(b)).toBeGreaterThan(0);
  expect((await a.status()).routes[0].stages[0].active_sequences).toBeLessThanOrEqual(1);
  // Its replica holds memory here, which another model may need.
  expect(a.host.routes.holders()[1].reservations).toHaveLength(2);
  killWorker(b);
  isOver = true;
  expect(await answer(a)).toEqual(SHORT.output_ids);
  expect((await endOf(a, batch)).lines).toEqual(alone.lines);
});

test.each([
  ['is planned afresh', (a: TestHost) => a.host.routes.reload('tiny')],
  ['loses its worker', killWorker],
])('with one slot, a batch and a request both end if the model %s', async (_, upset) => {
  const a = await requester({ max_layers: null, parallel: 1 });
  const request = { model: 'tiny', parameters: { max_tokens: 6, temperature: 0 } };
  const inputs = [listOf(sentences(5).join('\n'))];
  const { lines } = await runBatch(a, inputs, request);
  let isOver = false;
  slowStepsUntil(a, () => isOver);
  const batch = await startBatch(a, inputs, request);
  await expect.poll(() => a.host.engine.running).toBe(1);
  const answered = answer(a);
  await expect.poll(() => a.host.engine.waiting).toBe(1);
  await upset(a);
  isOver = true;
  expect(await answered).toEqual(SHORT.output_ids);
  expect((await endOf(a, batch)).lines).toEqual(lines);
});

test('a batch that is kept here never uses a route with peers', async () => {
  const a = await requester();
  const b = await openLender(a);
  await a.call('load', { model: 'tiny' });
  const batch = await runBatch(a, [listOf('Hi')], { model: 'tiny', share: false });
  expect(batch).toMatchObject({ state: 'failed', lines: [], error: { code: 'no_route' } });
  expect(givenTokens(b)).toBe(0);
});

test('requests spill over only with --offload when-faster', async () => {
  const { a, b } = await pair();
  const seen = onRuns(b, () => {});
  const [{ result }] = await expectedLines(a, ['x']);
  const ask = async () => (await a.call('task', { model: 'encoder', inputs: ['x'] })).results[0];
  const burst = () => Promise.all(Array.from({ length: 30 }, ask));
  slowUntil(a, () => seen.runs > 0);
  await burst();
  expect(b.host.stages.list()).toEqual([]);
  await a.call('config_set', { key: 'offload', value: 'when-faster' });
  expect(await burst()).toEqual(Array(30).fill(result));
  expect(seen.runs).toBeGreaterThan(0);
});

test('so do answers that wait for a slot, and they outlast the loss of their replica', async () => {
  const a = await requester({ max_layers: null, parallel: 1, offload: 'when-faster' });
  await a.call('load', { model: 'tiny' });
  const b = await openLender(a);
  let isOver = false;
  slowStepsUntil(a, () => isOver);
  const answers = Promise.all(Array.from({ length: 12 }, () => answer(a)));
  await expect.poll(() => givenTokens(b), { interval: 5 }).toBeGreaterThan(50);
  killWorker(b);
  isOver = true;
  expect(await answers).toEqual(Array(12).fill(SHORT.output_ids));
  expect([a.host.engine.running, a.host.engine.waiting]).toEqual([0, 0]);
});
