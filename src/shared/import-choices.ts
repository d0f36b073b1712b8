import { z } from 'zod';

/** The `proposal` of a `choice_needed` error. The answer is the same `add` with one `pick`. */
export const choicesSchema = z.object({
  choices: z.array(z.object({ pick: z.string(), label: z.string() })).min(1),
});
export type ImportChoice = z.infer<typeof choicesSchema>['choices'][number];
