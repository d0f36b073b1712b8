// The grammar program. It follows one answer at a time, so a slow grammar holds up nobody else.
import { LRUCache } from 'lru-cache';
import { messageOf, StagecoachError } from '../../../../shared/errors.ts';
import { answerRequests } from '../../../programs/program.ts';
import { readVocabulary } from '../vocabulary.ts';
import { compile } from './compile.ts';
import type { GrammarTask, Mask, Opening } from './grammars.ts';
import { Matcher } from './matcher.ts';
import type { Term } from './terms.ts';

const KEPT_GRAMMARS = 8;

/** The tokenizer that was used last, with the text of each special token. */
let known: { key: string; matcher: Matcher; special: Map<number, string> } | undefined;
const grammars = new LRUCache<string, Term>({ max: KEPT_GRAMMARS });
let current: { scope?: string; matcher: Matcher; grammar: Term; hidden: number[] } | undefined;

/** Returns the special tokens that count as text. The others are hidden from every mask. */
async function open(opening: Opening): Promise<number[]> {
  const { files, vocabularySize, format, markers = [], scope } = opening;
  const key = JSON.stringify([files, vocabularySize]);
  if (known?.key !== key) {
    const { bytesOf, special } = await readVocabulary(files);
    const matcher = new Matcher(Array.from({ length: vocabularySize }, (_, id) => bytesOf(id)));
    const texts = new Map([...special].map((id) => [id, bytesOf(id).toString()]));
    known = { key, matcher, special: texts };
  }
  const { matcher, special } = known;
  if (scope !== current?.scope) {
    grammars.clear();
    matcher.forget();
  }
  const source = JSON.stringify(format);
  const grammar = grammars.get(source) ?? compile(format);
  grammars.set(source, grammar);
  const isShown = (id: number): boolean =>
    markers.includes(id) || source.includes(special.get(id) ?? '');
  current = { scope, matcher, grammar, hidden: [...special.keys()].filter((id) => !isShown(id)) };
  return [...special.keys()].filter(isShown);
}

function maskAfter(token: number | null): Mask<string> {
  if (!current) throw new Error('no grammar is open');
  const { matcher, grammar, hidden } = current;
  if (token === null) matcher.start(grammar);
  else matcher.accept(token);
  const mask = matcher.mask();
  for (const id of hidden) mask[id >> 3] = (mask[id >> 3] ?? 0) & ~(1 << (id & 7));
  return { mask: Buffer.from(mask).toString('base64'), mayEnd: matcher.mayEnd };
}

answerRequests(async (task: GrammarTask) => {
  try {
    return task.op === 'open' ? await open(task) : maskAfter(task.after);
  } catch (error) {
    const reason = error instanceof RangeError ? 'it is too large' : messageOf(error);
    throw new StagecoachError('constraint_invalid', `${reason.slice(0, 500)}.`, '');
  }
});
