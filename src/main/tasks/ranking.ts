// The reranking task: a cross-encoder reads the query together with each document, and scores the pair.
import { z } from 'zod';
import { StagecoachError } from '../../shared/errors.ts';
import { at, sum } from '../../shared/lists.ts';
import type { Ranking, TaskResult } from '../../shared/tasks.ts';
import { numbersOf } from '../../shared/tensor-values.ts';
import { reportCuts, runTexts } from './encoder/run-texts.ts';
import { checkClasses, classifierParameters, scoresOf } from './scores.ts';
import { hasTask, MAX_INPUTS, task, type TaskJob, type WithTask } from './task.ts';

/** Of all pairs. The query is tokenised anew with each document, and all streams wait for that. */
const MAX_CHARACTERS = 32_000_000;

const parametersSchema = z.strictObject({
  ...classifierParameters,
  truncate: z.boolean().optional(),
  max_tokens_per_doc: z.int().positive().optional(),
});

export async function rank(
  job: TaskJob<WithTask<'text-ranking'>>,
  { query, documents }: Ranking,
  parameters: z.infer<typeof parametersSchema>,
): Promise<{ ranked: TaskResult<'text-ranking'>; tokenCount: number; truncated: number[] }> {
  if (sum(documents.map(({ length }) => query.length + length)) > MAX_CHARACTERS) {
    const message = `With the query before each, the documents have over ${MAX_CHARACTERS} characters.`;
    const remedy = 'Shorten the query, or send fewer documents at a time.';
    throw new StagecoachError('invalid_request', message, remedy, 'query');
  }
  const facts = job.model.manifest.task;
  const pairs = await job.text.tokenizerOf(facts, job.signal).encodeAll(
    documents.map((document) => [query, document]),
    facts.max_tokens,
    parameters.max_tokens_per_doc,
  );
  const truncated = reportCuts(job, facts, pairs, parameters.truncate, 'With the query, document');
  const logits = await runTexts(job, facts, pairs, (output) => {
    const values = numbersOf(output);
    checkClasses(values.length, 1);
    return at(values, 0);
  });
  const scores = scoresOf(logits, parameters.function_to_apply ?? facts.activation);
  // By the logits, since the sigmoid gives all very good documents the same 1.
  const order = [...logits.keys()].sort((a, b) => at(logits, b) - at(logits, a));
  return {
    ranked: order.slice(0, parameters.top_k).map((index) => ({ index, score: at(scores, index) })),
    tokenCount: sum(pairs.map(({ ids }) => ids.length)),
    truncated,
  };
}

export const RANKING = task({
  name: 'text-ranking',
  takes: 'text',
  input: z.strictObject(
    { query: z.string(), documents: z.array(z.string()).max(MAX_INPUTS) },
    'expected {"query", "documents"}',
  ),
  parameters: parametersSchema,
  supports: hasTask('text-ranking'),
  inputsOf([query, ...documents]) {
    if (query !== undefined && documents.length > 0) return [{ query, documents }];
    const remedy = 'Give the query first, and then each document.';
    throw new StagecoachError('invalid_request', 'There are no documents to rank.', remedy);
  },
  describe: (manifest) => ({ max_tokens: manifest.task.max_tokens }),
  async run(job, inputs, parameters) {
    if (sum(inputs.map(({ documents }) => documents.length)) > MAX_INPUTS) {
      const message = `The queries have more than ${MAX_INPUTS} documents in all.`;
      throw new StagecoachError('invalid_request', message, 'Send fewer at a time.', 'inputs');
    }
    const results = [];
    for (const input of inputs) results.push((await rank(job, input, parameters)).ranked);
    return results;
  },
});
