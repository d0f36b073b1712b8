// The text program. Tokenizers and chat templates are programs from strangers: one can loop
// forever or abort its process, so they run here, where the host can limit and replace them.
import { LRUCache } from 'lru-cache';
import { messageOf, StagecoachError } from '../../../shared/errors.ts';
import { MIB } from '../../../shared/sizes.ts';
import { parseWritten } from '../../../shared/written-json.ts';
import { answerRequests } from '../../programs/program.ts';
import { memoryCapOf } from '../../stages/memory-cap.ts';
import { templateOf, type Chat } from './chat-template.ts';
import { withoutMarks } from './control-tokens.ts';
import { encode, encodeTexts, joinPieces, locateTokens } from './encodings.ts';
import { KEPT_TOKENIZERS, MEMORY_MIB } from './limits.ts';
import { framed, placesOf } from './picture-marks.ts';
import { tableOf } from './plain-texts.ts';
import type { Decoding, TextRequest } from './text-program.ts';
import { readVocabulary, type Vocabulary } from './vocabulary.ts';

const MAX_TEXT_CHARACTERS = 16 * MIB;
const MAX_TABLE_TOKENS = 2 ** 19;

const loaded = new LRUCache<string, Vocabulary>({ max: KEPT_TOKENIZERS });

function limited(text: string): string {
  if (text.length <= MAX_TEXT_CHARACTERS) return text;
  throw new Error(`it made ${text.length} characters; the limit is ${MAX_TEXT_CHARACTERS}`);
}

function decode(model: Vocabulary, ids: number[], decoding: Decoding): string {
  const { tokenOf, special } = model;
  const { skipsSpecial, spacesSpecial, shown = [] } = decoding;
  const isApart = (id = -1): boolean => special.has(id) && !shown.includes(id);
  // A head may be wider than its vocabulary.
  const kept = ids.filter((id) => tokenOf(id) !== '' && !(skipsSpecial && isApart(id)));
  const runs: number[][] = [];
  kept.forEach((id, index) => {
    if (index === 0 || (spacesSpecial && (isApart(id) || isApart(kept[index - 1])))) runs.push([]);
    runs.at(-1)?.push(id);
  });
  return runs.map(model.decode).join(' ');
}

async function answer(request: TextRequest): Promise<unknown> {
  const { task, tokenizerFile, configFile } = request;
  const model = loaded.get(tokenizerFile + configFile) ?? (await readVocabulary(request));
  loaded.set(tokenizerFile + configFile, model);
  switch (task.op) {
    case 'encode':
      return encode(model, task.text, task.maxTokens);
    case 'encode_all':
      return Promise.all(
        task.texts.map((texts) => encodeTexts(model, texts, task.maxTokens, task.maxSecond)),
      );
    case 'locate':
      return Promise.all(task.texts.map((text) => locateTokens(model, text)));
    case 'join':
      return task.phrases.map((pieces) => limited(joinPieces(model, pieces)));
    case 'chat': {
      const { tokenizer, config, addedTokens } = model;
      const chat = parseWritten(task.chat) as Chat;
      const template = templateOf(config, addedTokens, chat.tools.length > 0);
      const { text: rendered, manner, pictures } = template.promptOf(chat);
      const text = framed(rendered, chat.pictureText);
      const { length } = withoutMarks(limited(text));
      if (length > task.maxCharacters) {
        const message = `The messages come to ${length} characters; the context holds at most ${task.maxCharacters}.`;
        throw new StagecoachError('context_exceeded', message, 'Shorten them, or raise --context.');
      }
      // The template writes the special tokens itself.
      const ids = (await tokenizer.encode(text, null, { addSpecialTokens: false })).getIds();
      return { ids, manner, places: placesOf(pictures, ids, model.tokenOf, chat.pictureText) };
    }
    case 'reasoning':
      return templateOf(model.config, model.addedTokens, false).reasoning;
    case 'decode':
      return task.lists.map((ids) => limited(decode(model, ids, task.decoding)));
    case 'plain':
      return limited(tableOf(model, Math.min(task.size, MAX_TABLE_TOKENS)));
    case 'bytes':
      return task.ids.map((id) => [...model.bytesOf(id)]);
  }
}

/** Has the system limit this process's memory. Returns the limit if the program must watch that itself. */
function limitMemory(): number | undefined {
  try {
    const cap = memoryCapOf(process.pid);
    cap?.set(MEMORY_MIB * MIB);
    return cap ? undefined : MEMORY_MIB;
  } catch {
    return MEMORY_MIB;
  }
}

answerRequests(async (request: TextRequest) => {
  try {
    return await answer(request);
  } catch (error) {
    if (error instanceof StagecoachError) throw error;
    const message = `The model's tokenizer or template failed: ${withoutMarks(messageOf(error)).slice(0, 1000)}.`;
    const remedy = 'Check the messages against what the model expects.';
    throw new StagecoachError('text_program_failed', message, remedy);
  }
}, limitMemory());
