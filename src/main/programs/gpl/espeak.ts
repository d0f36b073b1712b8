// The phoneme program: text in, phonemes out. It is a program of its own because eSpeak NG is under
// the GPL (see docs/packaging.md).
import createEspeak from '@echogarden/espeak-ng-emscripten';
import { StagecoachError } from '../../../shared/errors.ts';
import { answerRequests } from '../program.ts';

export interface PhonemeRequest {
  readonly text: string;
  /** eSpeak's name for it, such as "en-us". */
  readonly language: string;
}

export interface Clause {
  /** In the International Phonetic Alphabet, with spaces between the words. */
  readonly phonemes: string;
  /** The punctuation at its end, as one of .?!,:; or nothing. */
  readonly mark: string;
  readonly endsSentence: boolean;
}

const MEMORY_MIB = 512;

/** What each kind of punctuation is to Piper's voices. They hear no mark for those of the last two. */
const ENDINGS: readonly [signs: string, mark: string, endsSentence: boolean][] = [
  ['.۔።｡', '.', true],
  ['?\u037e؟፧⁇', '?', true],
  ['!‼', '!', true],
  [',՝،፣､', ',', false],
  [':፥፦', ':', false],
  [';\u0387؛፤–—', ';', false],
  ['…¡¿、，：；', '', false],
  ['\n։।॥෴།჻。！．？', '', true],
];
const SIGNS = ENDINGS.map(([signs]) => signs.trim()).join('');
/** Where a clause may end. A full stop, a comma or a colon within a word or a number never ends one. */
const CANDIDATES = new RegExp(`\\.{3,}|[?!]+|\\n\\s*\\n|(?![.,:][\\p{L}\\p{N}])[${SIGNS}]`, 'gu');
const PARAGRAPH = /\n\s*\n/;

const loading = createEspeak().then((library) => ({
  library,
  espeak: new library.eSpeakNGWorker(),
}));

/**
 * This build tells the phonemes of each clause, but not what ended it, which Piper's voices need. So it
 * is shown the text up to just past each punctuation mark, to see whether it makes two clauses of that.
 */
function clausesOf(text: string, phrasesOf: (text: string) => string[]): Clause[] {
  const clauses: Clause[] = [];
  let start = 0;
  const add = (end: number, sign: string): void => {
    const [, mark = '', endsSentence = true] =
      ENDINGS.find(([signs]) => signs.includes(sign)) ?? [];
    const phrases = phrasesOf(text.slice(start, end));
    const last = phrases.pop() ?? '';
    // It breaks up a clause of several hundred letters by itself.
    for (const phonemes of phrases)
      clauses.push({ phonemes: `${phonemes} `, mark: '', endsSentence: false });
    clauses.push({ phonemes: last, mark, endsSentence });
    start = end;
  };
  for (const { 0: signs, index } of text.matchAll(CANDIDATES)) {
    if (index < start) continue;
    const after = index + signs.length;
    const [, gap = '', next = ''] = /^(\s*)(.?)/su.exec(text.slice(after)) ?? [];
    const end = after + gap.length;
    if (next !== '' && phrasesOf(`${text.slice(start, end)}${next}xx`).length < 2) continue;
    add(end, PARAGRAPH.test(gap) ? '\n' : signs.startsWith('...') ? '…' : signs.charAt(0));
  }
  if (start < text.length) add(text.length, '\n');
  return clauses;
}

answerRequests(async ({ text, language }: PhonemeRequest): Promise<Clause[]> => {
  const { library, espeak } = await loading;
  if (espeak.set_voice(language) !== 0) {
    const message = `The voice speaks "${language}", a language that eSpeak NG has no phonemes for here.`;
    throw new StagecoachError('invalid_request', message, 'Use a voice of another language.');
  }
  const phrasesOf = (part: string): string[] => {
    const { ptr } = espeak.text_to_phonemes(part, 1);
    const result = Buffer.from(library.HEAPU8.subarray(ptr, library.HEAPU8.indexOf(0, ptr)));
    library._free(ptr);
    // It puts "_" between phonemes, and the name of a foreign word's language in brackets.
    return result
      .toString()
      .replace(/_|\([^)]+\)/g, '')
      .split(' | ');
  };
  // Control characters would be commands to it.
  return clausesOf(text.replace(/[^\P{Cc}\n]/gu, ' '), phrasesOf);
}, MEMORY_MIB);
