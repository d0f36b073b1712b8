import { StagecoachError } from '../../shared/errors.ts';
import { sum } from '../../shared/lists.ts';
import type { LanguageManifest } from '../models/manifest.ts';
import type { GenerationRequest } from './request.ts';
import { MAX_CHARACTERS_PER_TOKEN, type Chat, type TextProgram } from './text-program.ts';

function tooLong(size: string, context: number): StagecoachError {
  const message = `The prompt has ${size}; the context holds ${context} tokens, the answer included.`;
  return new StagecoachError('context_exceeded', message, 'Shorten it, or raise --context.');
}

function invalid(message: string, param: string): StagecoachError {
  return new StagecoachError('invalid_request', message, 'See docs/api.md.', param);
}

export function checkRoom(promptTokens: number, context: number): void {
  if (promptTokens >= context) throw tooLong(`${promptTokens} tokens`, context);
}

/** The tokens that a request starts from, checked against the model. */
export async function promptOf(
  text: TextProgram,
  manifest: LanguageManifest,
  request: GenerationRequest,
  context: number,
): Promise<number[]> {
  const {
    messages,
    continue_final_message: continueFinal,
    chat_template_kwargs: variables,
  } = request;
  const encode = (input: string | Chat): Promise<number[]> => {
    const characters =
      typeof input === 'string'
        ? input.length
        : sum(input.messages.map(({ content }) => content.length));
    if (characters > context * MAX_CHARACTERS_PER_TOKEN)
      throw tooLong(`${characters} characters`, context);
    return text.encode(manifest, input);
  };
  const input =
    request.input_ids ??
    request.prompt ??
    request.text ??
    (messages && { messages, continueFinal, variables });
  if (input === undefined) {
    throw invalid(
      'The request has none of "messages", "prompt", "text" and "input_ids".',
      'messages',
    );
  }
  const prompt = Array.isArray(input) ? input : await encode(input);
  if (prompt.length === 0) throw invalid('The prompt is empty.', 'prompt');
  const unknown = prompt.find((token) => token >= manifest.vocabulary_size);
  if (unknown !== undefined) {
    throw invalid(
      `The token ${unknown} is outside the vocabulary of ${manifest.vocabulary_size}.`,
      'input_ids',
    );
  }
  checkRoom(prompt.length, context);
  return prompt;
}
