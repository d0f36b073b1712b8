import path from 'node:path';
import { beforeEach, describe, expect, test } from 'vitest';
import { layoutOf } from '../../src/main/models/part.ts';
import { orSkip } from '../support/available.ts';
import { backendCases, judge } from '../support/backend-cases.ts';
import { ROOT, SAMPLE } from '../support/folders.ts';
import { randomTensor } from '../support/graphs.ts';
import { openHost } from '../support/host.ts';
import { needsHub } from '../support/hub-models.ts';
import { expectSameInStages } from '../support/in-stages.ts';
import { exported, python } from '../support/python.ts';
import { stockGreedy } from '../support/stock-decoder.ts';

beforeEach(async (context) => void (await orSkip(context, () => python('-c', 'pass'))));

describe('what the exporters write', () => {
  beforeEach(needsHub);
  const THIRDS = [
    [0, 10],
    [10, 20],
    [20, 30],
  ];
  // A sentence over and over, for more than one chunk of prefill, and then the start of another.
  const PROMPT = [
    ...Array(40).fill([504, 3575, 282, 4649, 314, 7042, 30]).flat(),
    1249,
    1343,
    2042,
    2775,
    563,
    4649,
    42,
  ];

  async function addInThirds(source: string) {
    const host = await openHost({ stages: 3, context: 512 });
    const summary = await host.call('add', { source, name: 'm' });
    const { stages } = await host.call('load', { model: 'm' });
    expect(stages.map(({ layers }) => layers)).toEqual(THIRDS);
    const { manifest } = await host.host.store.model('m');
    const middle = layoutOf(manifest, { start: 11, end: 21, context: 512, slots: 1 })!;
    expect(middle.inputs).not.toContain('input_ids');
    expect(manifest).toMatchObject({
      takes_one_token: false,
      feeds: expect.arrayContaining([expect.objectContaining({ role: 'logits_from' })]),
    });
    return { ...host, summary, middle };
  }

  test.each([
    ['optimum', 'model.onnx', false],
    ['merged', 'decoder_model_merged.onnx', false],
    ['genai', 'cpu_and_mobile/cpu-fp32/model.onnx', true],
    ['community', 'onnx/model.onnx', false],
    // Its weights are small, but it computes in float32.
    ['community', 'onnx/model_q4.onnx', false],
  ] as const)(
    '%s: three stages give the tokens of the unsplit file under the stock binding',
    async (layout, name, inPlace) => {
      const file = path.join(await exported(layout), name);
      const expected = await stockGreedy(file, PROMPT, 16);
      expect(expected.length).toBeGreaterThan(8);
      const { greedy, summary, middle } = await addInThirds(file);
      expect(await greedy('m', PROMPT, expected.length)).toEqual(expected);
      expect(middle.in_place).toBe(inPlace);
      expect(summary.notes).toEqual(
        inPlace ? [] : [expect.stringMatching(/cache is copied at every token/)],
      );
      if (inPlace) expect(middle.inputs).toHaveLength(1);
    },
  );

  test.each([
    ['genai', '', /cpu-int4\/model.onnx suits/],
    ['community', '', /model_q4.onnx suits/],
    ['community', 'onnx/model_q4f16.onnx', /copied/],
    ['community', 'onnx/model_fp16.onnx', /copied/],
    ['community', 'onnx/model_int8.onnx', /copied/],
  ] as const)('%s %s: a smaller variant answers on three stages', async (layout, name, note) => {
    const { call, summary } = await addInThirds(path.join(await exported(layout), name));
    expect(summary.notes[0]).toMatch(note);
    // In 4 bits, a chat's answer has a near tie after "France", so the prompt goes past that.
    const prompt = 'Question: What is the capital of France?\nAnswer: The capital of France is';
    expect((await call('chat', { prompt, max_tokens: 4 })).text).toMatch(/Paris/);
  });

  test('ResNet-50 gives the same output on one, two and three stages', async () => {
    await expectSameInStages(path.join(await exported('resnet'), 'model.onnx'), [
      randomTensor('pixel_values', [2, 3, 224, 224]),
    ]);
  });
});

test(
  "run passes ONNX's backend test cases wherever the runtime does",
  { timeout: 3_600_000 },
  async () => {
    const data = (await python('-c', 'import onnx.backend.test as t; print(t.__path__[0])')).trim();
    const cases = backendCases(path.join(data, 'data'), process.env.ALL_BACKEND_CASES === '1');
    expect(new Set(cases.flatMap(({ dtypes }) => dtypes)).size).toBe(12);
    const { call } = await openHost();
    const waiting = [...cases];
    const verdicts: Record<string, string[]> = {
      passed: [],
      'fails in the runtime too': [],
      failed: [],
    };
    const work = async () => {
      for (let next = waiting.pop(); next; next = waiting.pop()) {
        const { verdict, reason } = await judge(call, next);
        verdicts[verdict].push(`${path.basename(next.folder)} ${reason}`);
      }
    };
    await Promise.all([work(), work()]);
    console.log(
      Object.entries(verdicts)
        .map(([verdict, names]) => `${names.length} ${verdict}`)
        .join(', '),
    );
    expect(verdicts.failed).toEqual([]);
    expect(verdicts.passed.length).toBeGreaterThan(0.75 * cases.length);
  },
);

test('tritonclient runs a graph and one of its stages', async () => {
  const { call, url } = await openHost();
  await call('add', { source: SAMPLE });
  const answers = JSON.parse(
    await python(path.join(ROOT, 'test/support/triton-client.py'), new URL(url).host),
  );
  expect(answers).toEqual({
    up: [true, true, true],
    absent_is_ready: false,
    server: 'stagecoach',
    inputs: [{ name: 'picture', datatype: 'UINT8', shape: [-1, -1, 3] }],
    json: Array(4).fill([0, 255, 255, 255]),
    binary: answers.json,
    compressed: answers.json,
    stage: [[Array(4).fill([0, 0, 255, 255])]],
    refusal: ['404', expect.stringMatching(/no model "absent"/)],
  });
});
