// The text classification task: a text, or a pair of texts, gets a score for each label.
import { z } from 'zod';
import { reportCuts, runTexts } from './encoder/run-texts.ts';
import { bestLabels, classifierParameters, scoresIn } from './scores.ts';
import { hasTask, task } from './task.ts';

export const TEXT_CLASSIFICATION = task({
  name: 'text-classification',
  takes: 'text',
  input: z.union(
    [z.string(), z.strictObject({ text: z.string(), text_pair: z.string().optional() })],
    'expected a text, or {"text", "text_pair"}',
  ),
  parameters: z.strictObject({ ...classifierParameters, truncation: z.boolean().optional() }),
  supports: hasTask('text-classification'),
  describe: ({ task: { labels, max_tokens } }) => ({ label_count: labels.length, max_tokens }),
  async run(job, inputs, parameters) {
    const facts = job.model.manifest.task;
    const texts = await job.text.tokenizerOf(facts, job.signal).encodeAll(
      inputs.map((input) => (typeof input === 'string' ? [input] : [input.text, input.text_pair])),
      facts.max_tokens,
    );
    reportCuts(job, facts, texts, parameters.truncation);
    const scoring = parameters.function_to_apply ?? facts.activation;
    return runTexts(job, facts, texts, (output) =>
      bestLabels(scoresIn(output, scoring), facts.labels, parameters.top_k),
    );
  },
});
