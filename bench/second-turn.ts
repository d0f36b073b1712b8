import { sourceOf } from './cache.ts';
import { realCheckpoint, tokenizerOf } from './checkpoints.ts';
import { atMost, compare, type Measured } from './figures.ts';
import type { Options } from './options.ts';
import { owning } from './owned.ts';
import { cold, startServer, type Answer } from './server.ts';
import { addModel } from './stagecoach-engine.ts';

/** With the template, the question and the answer, a first turn has about 1,500. */
const DOCUMENT_TOKENS = 1420;
const ANSWER_TOKENS = 48;

/** What the prefix cache gains for a conversation's second turn. */
export async function measureSecondTurn(
  home: string,
  { rounds, threads }: Options,
): Promise<Measured> {
  console.error('Measuring a second turn');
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
