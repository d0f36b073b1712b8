// The text program. Tokenizers and chat templates are programs from strangers: one can loop
// forever or abort its process, so they run here, where the host can limit and replace them.
import fs from 'node:fs';
import { Template } from '@huggingface/jinja';
import { Tokenizer } from '@huggingface/tokenizers';
import { z } from 'zod';
import { messageOf, StagecoachError } from '../../shared/errors.ts';
import { MIB } from '../../shared/sizes.ts';
import { answerRequests } from '../programs/program.ts';
import type { Chat, TextRequest } from './text-program.ts';

const MAX_TEXT_CHARACTERS = 16 * MIB;
const KEPT_TOKENIZERS = 3;

interface Loaded {
  readonly tokenizer: Tokenizer;
  readonly config: Record<string, unknown>;
}

const loaded = new Map<string, Loaded>();

function load({ tokenizerFile, configFile }: TextRequest): Loaded {
  const read = (file: string): Record<string, unknown> =>
    JSON.parse(fs.readFileSync(file, 'utf8')) as Record<string, unknown>;
  const key = tokenizerFile + configFile;
  let entry = loaded.get(key);
  if (!entry) {
    const config = read(configFile);
    entry = { tokenizer: new Tokenizer(read(tokenizerFile), config), config };
  }
  loaded.delete(key);
  loaded.set(key, entry);
  for (const old of [...loaded.keys()].slice(0, -KEPT_TOKENIZERS)) loaded.delete(old);
  return entry;
}

const templatesSchema = z.union([
  z.string(),
  z
    .array(z.object({ name: z.string(), template: z.string() }))
    .transform((templates) => templates.find(({ name }) => name === 'default')?.template),
]);
const specialTokenSchema = z.union([
  z.string(),
  z.object({ content: z.string() }).transform(({ content }) => content),
]);

function render({ config }: Loaded, { messages, continueFinal, variables }: Chat): string {
  const source = templatesSchema.safeParse(config.chat_template).data;
  if (!source) {
    throw new StagecoachError(
      'no_chat_template',
      'This model has no chat template.',
      'Send a "prompt" to /v1/completions instead.',
      'messages',
    );
  }
  const specialTokens = Object.entries(config)
    .filter(([key]) => key.endsWith('_token'))
    .map(([key, value]) => [key, specialTokenSchema.safeParse(value).data] as const);
  const text = new Template(source).render({
    ...Object.fromEntries(specialTokens),
    ...variables,
    messages,
    add_generation_prompt: !continueFinal,
  });
  if (!continueFinal) return text;
  // Cut off what closes the last message. A template may have trimmed that message's spaces.
  const content = messages.at(-1)?.content ?? '';
  const final = text.includes(content) ? content : content.trim();
  if (!text.includes(final)) throw new Error('the last message does not appear in the prompt');
  return text.slice(0, text.lastIndexOf(final) + final.length);
}

function encode({ tokenizer }: Loaded, text: string, maxTokens = Infinity): number[] {
  const { ids } = tokenizer.encode(text);
  if (ids.length <= maxTokens) return ids;
  // What the tokenizer puts around any text shows in what it makes of none.
  const frame = tokenizer.encode('').ids;
  const differs = frame.findIndex((id, index) => id !== ids[index]);
  const closing = differs < 0 ? [] : frame.slice(differs);
  return [...ids.slice(0, maxTokens - closing.length), ...closing];
}

function limited(text: string): string {
  if (text.length <= MAX_TEXT_CHARACTERS) return text;
  throw new Error(`it made ${text.length} characters; the limit is ${MAX_TEXT_CHARACTERS}`);
}

function answer(request: TextRequest): number[] | string[] {
  const model = load(request);
  const { task } = request;
  switch (task.op) {
    case 'encode':
      return encode(model, task.text, task.maxTokens);
    case 'chat':
      // The template writes the special tokens itself.
      return model.tokenizer.encode(limited(render(model, task.chat)), {
        add_special_tokens: false,
      }).ids;
    case 'decode': {
      // Cleaning up spaces would rewrite text that has been sent already.
      const options = {
        skip_special_tokens: task.skipSpecial,
        clean_up_tokenization_spaces: false,
      };
      // A head may be wider than its vocabulary.
      const isKnown = (id: number): boolean => model.tokenizer.id_to_token(id) !== undefined;
      const lists = task.lists.map((ids) => ids.filter(isKnown));
      return lists.map((ids) =>
        ids.length === 0 ? '' : limited(model.tokenizer.decode(ids, options)),
      );
    }
  }
}

answerRequests((request: TextRequest) => {
  try {
    return answer(request);
  } catch (error) {
    if (error instanceof StagecoachError) throw error;
    const message = `The model's tokenizer or template failed: ${messageOf(error).slice(0, 1000)}.`;
    throw new StagecoachError(
      'text_program_failed',
      message,
      'Check the messages against what the model expects.',
    );
  }
});
