import { describe, expect, test, vi } from 'vitest';
import { Drafter } from '../src/main/engine/drafter.ts';
import { GREEDY, Sampler } from '../src/main/engine/sampler.ts';
import { Scheduler, type Batch } from '../src/main/engine/scheduler.ts';
import { Run, Sequence } from '../src/main/engine/sequence.ts';

const END = 99;
const ROUTE = {
  ...{ slots: 4, context: 4096, chunkTokens: 256, depth: 2, lanes: 1 },
  ...{ isRecurrent: false, rewindsFreely: true },
};

function waiting(scheduler: Scheduler, client: string, options = {}) {
  const sequence = new Sequence({ model: {} as never, client, ...options });
  scheduler.add(sequence);
  sequence.phase = 'waiting';
  return sequence;
}

describe('the queue', () => {
  test('lets clients take turns, each in the order of its requests', () => {
    const scheduler = new Scheduler(1);
    const names = ['a1', 'a2', 'a3', 'b1', 'b2', 'c1'];
    const sequences = names.map((name) => waiting(scheduler, name[0]));
    const order = names.map(() => {
      const [next, ...others] = scheduler.schedule().admitted;
      expect(others).toEqual([]);
      scheduler.remove(next, false);
      return names[sequences.indexOf(next)];
    });
    expect(order).toEqual(['a1', 'b1', 'c1', 'a2', 'b2', 'a3']);
  });

  test('does not let clients that keep coming back starve one that waits', () => {
    const scheduler = new Scheduler(1);
    for (const client of 'bbac') waiting(scheduler, client);
    const order = Array.from({ length: 12 }, () => {
      const [next] = scheduler.schedule().admitted;
      const { client } = next.options;
      scheduler.remove(next, false);
      if (client !== 'b') waiting(scheduler, client);
      return client;
    });
    expect(order.lastIndexOf('b')).toBe(3);
  });

  test('takes a slot only from the client that has the most, and only while it is parked', () => {
    const scheduler = new Scheduler(3);
    const [lone, older, newer] = [...'abb'].map((client) =>
      waiting(scheduler, client, { isPreemptible: true }),
    );
    scheduler.schedule();
    lone.parkedAtMs = 1;
    waiting(scheduler, 'c');
    expect(scheduler.schedule().preempted).toBeUndefined();
    [older.parkedAtMs, newer.parkedAtMs] = [2, 3];
    expect(scheduler.schedule().preempted).toBe(older);
  });
});

describe('steps', () => {
  function routed(changes = {}) {
    const scheduler = new Scheduler(4);
    scheduler.moveTo({ ...ROUTE, ...changes });
    let inFlight: Batch[] = [];
    const schedule = () => {
      const { claims, batches } = scheduler.schedule();
      for (const sequence of claims) Object.assign(sequence, { isAligned: true, inFlight: 0 });
      inFlight.push(...batches);
      return claims.length > 0 ? schedule() : inFlight.map(({ steps }) => steps);
    };
    return {
      generate(tokens: number[], drafts = false) {
        const sequence = waiting(scheduler, '');
        const sampler = new Sampler({ ...GREEDY, maxTokens: 100 }, tokens);
        void sampler.prepare();
        return Object.assign(sequence, {
          phase: 'running',
          run: new Run({ tokens, sampler, drafts }, [END]),
        });
      },
      /** The lengths of the steps that are in flight, batch by batch. */
      lengths: () => schedule().map((steps) => steps.map(({ length }) => length)),
      schedule,
      finish({ reads = true } = {}) {
        for (const batch of inFlight) {
          const results = batch.steps.map(({ order }) => ({
            token: order ? 7 : null,
            tensors: [],
          }));
          scheduler.finish(batch, results, 10);
          for (const { run } of batch.steps) {
            void run.work.sampler?.prepare();
            if (reads) run.outputs.length = 0;
          }
        }
        inFlight = [];
      },
    };
  }
  const prompt = (length: number) => Array(length).fill(1);

  test('a prompt has a chunk in flight for each stage, and its last token never runs alone', () => {
    const { generate, lengths, finish } = routed();
    generate(prompt(769));
    expect(lengths()).toEqual([[256], [256]]);
    finish();
    expect(lengths()).toEqual([[255], [2]]);
  });

  test('sequences decode in one batch for each device, and a new prompt goes between in short chunks', () => {
    const { generate, lengths, finish } = routed({ lanes: 2 });
    for (let count = 0; count < 3; count++) generate(prompt(5));
    lengths();
    finish();
    generate(prompt(300));
    expect(lengths().flat().toSorted()).toEqual([1, 1, 1, 64, 64]);
    expect(lengths().slice(0, 2)).toEqual([[1, 1], [1]]);
  });

  test('a batch has drafts only where its steps can be packed, and they share 15 tokens', () => {
    const decodeLengths = (packs: boolean, count: number) => {
      const { generate, lengths, finish } = routed({ packs });
      for (let index = 0; index < count; index++) generate(Array(40).fill(7), true);
      for (let round = 0; round < 12; round++) {
        lengths();
        finish();
      }
      return lengths();
    };
    vi.spyOn(Drafter.prototype, 'propose').mockImplementation((most) => Array(most).fill(7));
    expect(decodeLengths(false, 4)).toEqual([[1, 1, 1, 1]]);
    expect(decodeLengths(true, 4)).toEqual([[4, 4, 4, 4]]);
    expect(decodeLengths(true, 2)).toEqual([[8, 8]]);
    vi.restoreAllMocks();
  });

  test('a slow reader holds up only its own sequence', () => {
    const { generate, lengths, finish } = routed();
    const [slow, quick] = [generate(prompt(5)), generate(prompt(5))];
    for (let round = 0; round < 5; round++) {
      lengths();
      finish({ reads: false });
      quick.run.outputs.length = 0;
    }
    expect([slow.run.tokens.length, quick.run.tokens.length]).toEqual([7, 10]);
  });

  test('recurrent state is kept after the first turn, the last turn and the prompt', () => {
    const { generate, schedule } = routed({ isRecurrent: true, depth: 9 });
    generate([...prompt(9), END, ...prompt(9), END, ...prompt(9), END, ...prompt(10)]);
    expect(schedule().map(([{ position, snapshot }]) => [position, snapshot])).toEqual([
      [0, undefined],
      [10, 'turn'],
      [30, 'turn'],
      [38, 'prompt'],
    ]);
  });

  test("without recurrent state, a prompt's last chunk is marked and none is cut", () => {
    const { generate, schedule } = routed({ depth: 9 });
    generate(prompt(300));
    expect(schedule().map(([{ position, snapshot }]) => [position, snapshot])).toEqual([
      [0, undefined],
      [256, 'prompt'],
    ]);
  });
});
