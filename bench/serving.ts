import path from 'node:path';
import { sum } from '../src/shared/lists.ts';
import { sourceOf } from './cache.ts';
import { randomCheckpoint, realCheckpoint, tokenizerOf } from './checkpoints.ts';
import { coldTrial } from './engine.ts';
import { atLeast, atMost, compare, joinFigures, type Measured } from './figures.ts';
import { owning } from './owned.ts';
import { SMOLLM2_360M } from './random-checkpoint.ts';
import { cold, startServer, type Answer } from './server.ts';
import { addModel, complete } from './stagecoach-engine.ts';

const AT_ONCE = 8;
const NEW_TOKENS = 128;
/** With the template, the question and the answer, a first turn has about 1,500. */
const DOCUMENT_TOKENS = 1420;
const ANSWER_TOKENS = 48;

async function measureBatching(home: string, rounds: number, threads: number): Promise<Measured> {
  const model = 'random';
  addModel(home, await randomCheckpoint('360m', SMOLLM2_360M), model);
  return owning(async (own) => {
    const flags = { threads, parallel: AT_ONCE, context: 1024, device: 'cpu' };
    const server = own(await startServer(home, flags));
    /** From the requests to the last token, prefill included. */
    const rateOf = async (count: number, newTokens = NEW_TOKENS): Promise<number> => {
      const startMs = performance.now();
      const answers = await Promise.all(
        Array.from({ length: count }, () => complete(server, model, coldTrial(16, newTokens))),
      );
      const tokens = sum(answers.map(({ usage }) => usage.completion_tokens));
      return (1000 * tokens) / (performance.now() - startMs);
    };
    await rateOf(AT_ONCE, 8);
    const rates = { many: [] as number[], one: [] as number[] };
    for (let round = 0; round < rounds; round++) {
      rates.one.push(await rateOf(1));
      rates.many.push(await rateOf(AT_ONCE));
    }
    const name = '360M: eight requests at once';
    const comparison = compare(`${name}, tok/s`, 'one request', rates.many, rates.one);
    return {
      comparisons: [comparison],
      targets: [atLeast(`${name}, against one`, comparison.ratio, 2.3)],
    };
  });
}

async function measureSecondTurn(home: string, rounds: number, threads: number): Promise<Measured> {
  const model = 'real';
  const checkpoint = await realCheckpoint();
  addModel(home, checkpoint, model);
  const tokenizer = tokenizerOf(checkpoint);
  const text = ['article', 'story'].map((name) => sourceOf(`bench/texts/${name}.txt`)).join('\n');
  const tokens = (await tokenizer.encode(text)).getIds();
  const document = await tokenizer.decode(tokens.slice(0, DOCUMENT_TOKENS), false);
  const question = { role: 'user', content: `${document}\n\nSummarise the text above.` };

  return owning(async (own) => {
    const server = own(await startServer(home, { threads, device: 'cpu' }));
    /** Its number makes each conversation begin differently. */
    const chat = (number: number, turns: object[], newTokens: number): Promise<Answer> => {
      const system = { role: 'system', content: `${number}. You are a helpful assistant.` };
      return server.ask({ model, messages: [system, ...turns], max_tokens: newTokens });
    };
    await chat(0, [{ role: 'user', content: 'Hello' }], 8);
    const results: { first: Answer; warm: Answer; anew: Answer }[] = [];
    for (let round = 0; round < rounds; round++) {
      const first = cold(await chat(2 * round + 1, [question], ANSWER_TOKENS));
      const turns = [
        question,
        { role: 'assistant', content: first.text },
        { role: 'user', content: 'Why does the water tower have to be so high?' },
      ];
      const warm = await chat(2 * round + 1, turns, 4);
      results.push({ first, warm, anew: cold(await chat(2 * round + 2, turns, 4)) });
    }
    const name = '135M: first token of a second turn';
    const comparison = compare(
      `${name}, ms`,
      'the same turn, cold',
      results.map(({ warm }) => warm.firstTokenMs),
      results.map(({ anew }) => anew.firstTokenMs),
    );
    const firstTurn = results.map(({ first }) => first.usage.total_tokens);
    const found = results.map(({ warm }) => warm.usage.prompt_tokens_details.cached_tokens);
    return {
      comparisons: [comparison],
      targets: [atMost(`${name}, against the cold time`, comparison.ratio, 0.1)],
      facts: [
        { name: '135M: tokens of the first turn', value: Math.min(...firstTurn) },
        { name: '135M: cached tokens in the second turn', value: Math.min(...found) },
      ],
    };
  });
}

/** What batching and the prefix cache gain on one host. */
export async function measureServing(
  folder: string,
  rounds: number,
  threads: number,
): Promise<Measured> {
  console.error('Measuring requests at once, and a second turn');
  return joinFigures([
    await measureBatching(path.join(folder, 'batching'), rounds, threads),
    await measureSecondTurn(path.join(folder, 'turns'), rounds, threads),
  ]);
}
