// Hugging Face's text-generation payload, as a completion.
import { z } from 'zod';
import { COMPLETION_TOKENS } from '../../../shared/bridge.ts';
import type { Host } from '../../host.ts';
import { COMPLETION } from '../../tasks/completion.ts';
import type { Payload } from '../../tasks/payload.ts';
import { parseGenerationRequest } from '../../tasks/text/request.ts';
import { parseRequest } from '../bodies.ts';

const unserved = z.literal(false, 'only /v1/completions serves that').nullish();
const number = z.number().nullish();

const requestSchema = z.object({
  inputs: z.tuple([z.string()], 'expected one text'),
  parameters: z.strictObject({
    max_new_tokens: number.default(COMPLETION_TOKENS),
    return_full_text: z.boolean().nullish(),
    do_sample: z.boolean().nullish(),
    temperature: number,
    top_k: number,
    top_p: number,
    seed: number,
    repetition_penalty: number,
    frequency_penalty: number,
    stop: z.array(z.string()).nullish(),
    details: unserved,
    decoder_input_details: unserved,
    watermark: unserved,
  }),
});

export async function generateText(
  { generator }: Host,
  model: string,
  payload: Payload,
  asker: { client: string; signal: AbortSignal },
): Promise<{ generated_text: string }[]> {
  const { inputs, parameters } = parseRequest(requestSchema, payload);
  const [prompt] = inputs;
  const { temperature, top_k, top_p, seed, stop, max_new_tokens } = parameters;
  const { repetition_penalty, frequency_penalty } = parameters;
  // Hugging Face's servers decode greedily unless a parameter asks for sampling.
  const samples = parameters.do_sample === true || (temperature ?? top_k ?? top_p) != null;
  const request = parseGenerationRequest({
    ...{ model, prompt, max_new_tokens, top_k, top_p, seed, stop },
    ...{ repetition_penalty, frequency_penalty, temperature: samples ? temperature : 0 },
  });
  const { choices } = await generator.answer(request, { ...asker, task: COMPLETION });
  const start = parameters.return_full_text ? prompt : '';
  return choices.map(({ content }) => ({ generated_text: start + content }));
}
