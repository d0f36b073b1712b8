import { StagecoachError } from '../../../shared/errors.ts';
import { sum } from '../../../shared/lists.ts';
import type { LanguageManifest, Manifest } from '../../models/manifest.ts';
import type { ChatPicture, ChatPictures } from '../chat-pictures.ts';
import type { Demands } from './constraint.ts';
import type { Manner } from './manner.ts';
import type { MessageParser } from './message-parser.ts';
import { invalidField, type GenerationRequest } from './request.ts';
import { MAX_CHARACTERS_PER_TOKEN, type Tokenizer } from './text-program.ts';

/** A task that generates text. */
export interface TextTask {
  readonly name: 'text-generation';
  readonly supports: (manifest: Manifest) => manifest is LanguageManifest;
  /** How the model is expected to write its thoughts and calls after a prompt. */
  readonly mannerOf: (prompt: Prompt, demands: Demands) => Manner;
  readonly parserOf: (manner: Manner, demands: Demands) => MessageParser;
}

export interface Prompt {
  readonly ids: number[];
  /** If it was given as a text. */
  readonly text?: string;
  /** If it was made from messages. */
  readonly manner?: Manner;
  readonly pictures?: readonly ChatPicture[];
}

/** What it takes to make a request's prompts. */
export interface Prompting {
  readonly tokenizer: Tokenizer;
  readonly manifest: LanguageManifest;
  readonly request: GenerationRequest;
  readonly context: number;
  /** Without it, the messages may have no pictures. */
  readonly pictures?: Pick<ChatPictures, 'read'>;
}

function tooLong(size: string, context: number): StagecoachError {
  const message = `The prompt has ${size}; the context holds ${context} tokens, the answer included.`;
  return new StagecoachError('context_exceeded', message, 'Shorten it, or raise --context.');
}

/** Throws before a text that can't possibly fit is tokenised. Returns the most characters that could. */
export function checkCharacters(characters: number, { context }: Prompting): number {
  const most = context * MAX_CHARACTERS_PER_TOKEN;
  if (characters > most) throw tooLong(`${characters} characters`, context);
  return most;
}

export function checkLength({ ids, pictures = [] }: Prompt, context: number): void {
  if (ids.length < context) return;
  const ofPictures = sum(pictures.map(({ length }) => length));
  const share = ofPictures > 0 ? `, ${ofPictures} of them for pictures` : '';
  throw tooLong(`${ids.length} tokens${share}`, context);
}

export function checkTokens(
  field: string,
  tokens: readonly number[],
  { manifest }: Pick<Prompting, 'manifest'>,
): void {
  const size = manifest.vocabulary_size;
  const unknown = tokens.find((token) => token >= size);
  if (unknown === undefined) return;
  throw invalidField(
    field,
    `The token ${unknown} in "${field}" is outside the vocabulary of ${size}.`,
  );
}
