// The grammar program. It follows one answer at a time, so a slow grammar holds up nobody else.
import { LRUCache } from 'lru-cache';
import { messageOf, StagecoachError } from '../../../../shared/errors.ts';
import { answerRequests } from '../../../programs/program.ts';
import { THINKING } from '../tool-dialects.ts';
import { readVocabulary } from '../vocabulary.ts';
import { compile } from './compile.ts';
import { setAllowed, type GrammarTask, type Mask, type Opening } from './grammars.ts';
import { Matcher } from './matcher.ts';
import type { Term } from './terms.ts';

const KEPT_GRAMMARS = 8;

interface Tokens {
  readonly matcher: Matcher;
  /** The text of each special token. */
  readonly special: ReadonlyMap<number, string>;
}

let known: (Tokens & { readonly key: string }) | undefined;
const grammars = new LRUCache<string, Term>({ max: KEPT_GRAMMARS });
let current: { scope?: string; matcher: Matcher; grammar: Term; hidden: number[] } | undefined;

async function tokensOf({ files, vocabularySize }: Opening): Promise<Tokens> {
  const { bytesOf, special } = await readVocabulary(files);
  return {
    matcher: new Matcher(Array.from({ length: vocabularySize }, (_, id) => bytesOf(id))),
    special: new Map([...special].map((id) => [id, bytesOf(id).toString()])),
  };
}

/** Returns the special tokens that the format spells out, which are text in this answer. */
async function open(opening: Opening): Promise<number[]> {
  const { files, vocabularySize, format, scope } = opening;
  const key = JSON.stringify([files, vocabularySize]);
  if (known?.key !== key) known = { key, ...(await tokensOf(opening)) };
  const { matcher, special } = known;
  if (scope !== current?.scope) {
    grammars.clear();
    matcher.forget();
  }
  const source = JSON.stringify(format);
  const grammar = grammars.get(source) ?? compile(format);
  grammars.set(source, grammar);
  // Free text before a call may hold thoughts, whose markers no format names then.
  const spelled = source + THINKING.begin + THINKING.end;
  const isShown = (id: number): boolean => spelled.includes(special.get(id) ?? '');
  current = { scope, matcher, grammar, hidden: [...special.keys()].filter((id) => !isShown(id)) };
  return [...special.keys()].filter(isShown);
}

function maskAfter(token: number | null): Mask<string> {
  if (!current) throw new Error('no grammar is open');
  const { matcher, grammar, hidden } = current;
  if (token === null) matcher.start(grammar);
  else matcher.accept(token);
  const mask = matcher.mask();
  for (const id of hidden) setAllowed(mask, id, false);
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
