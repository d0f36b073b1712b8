// The grammar program. It follows one answer at a time, so a slow grammar holds up nobody else.
import type { CompiledGrammar, GrammarCompiler, GrammarMatcher } from '@mlc-ai/web-xgrammar';
import { StagecoachError } from '../../../shared/errors.ts';
import { Recent } from '../../../shared/recent.ts';
import { answerRequests } from '../../programs/program.ts';
import { THINKING } from '../chat-template.ts';
import { asByteLevel, readVocabulary, type Vocabulary } from '../vocabulary.ts';
import type { GrammarTask, Opening } from './grammars.ts';
import { validatorOf } from './json-schema.ts';
import { mend } from './mend.ts';
import { hasAborted, reasonOf, xgrammar } from './xgrammar.ts';

const KEPT_GRAMMARS = 8;

async function recall<Value>(
  recent: Recent<Value>,
  identity: unknown,
  make: () => Value | Promise<Value>,
): Promise<Value> {
  const key = JSON.stringify(identity);
  return recent.get(key) ?? recent.set(key, await make());
}

// The library's memory must be freed by hand.
const vocabularies = new Recent<Vocabulary>(1);
const compilers = new Recent<GrammarCompiler>(2, (compiler) => compiler.dispose());
const grammars = new Recent<CompiledGrammar>(KEPT_GRAMMARS, (grammar) => grammar.dispose());

let matcher: GrammarMatcher | undefined;

async function compilerOf(
  { bytesOf, special }: Vocabulary,
  size: number,
  shown: number[],
): Promise<GrammarCompiler> {
  // The library never allows an empty token. By one beyond the vocabulary it says that the text may end.
  const tokens = Array.from({ length: size }, (_, id) =>
    special.has(id) && !shown.includes(id) ? '' : asByteLevel(bytesOf(id)),
  );
  const info = await xgrammar.TokenizerInfo.createTokenizerInfo(
    [...tokens, 'end'],
    'byte_level',
    false,
    size + 1,
    size,
  );
  const compiler = await xgrammar.GrammarCompiler.createGrammarCompiler(info, false);
  info.dispose();
  return compiler;
}

/** Returns the special tokens that the format spells out, which are text in this answer. */
async function open({ files, vocabularySize: size, format }: Opening): Promise<number[]> {
  matcher?.dispose();
  matcher = undefined;
  const vocabulary = await recall(vocabularies, files, () => readVocabulary(files));
  const source = JSON.stringify(format);
  // Free text before a call may hold thoughts, whose markers no format names then.
  const spelled = source + THINKING.begin + THINKING.end;
  const shown = [...vocabulary.special].filter((id) =>
    spelled.includes(vocabulary.bytesOf(id).toString()),
  );
  const grammar = await recall(grammars, [files, size, source], async () => {
    const compiler = await recall(compilers, [files, size, shown], () =>
      compilerOf(vocabulary, size, shown),
    );
    return compiler.compileStructuralTag({ format: await mend(format) });
  });
  matcher = await xgrammar.GrammarMatcher.createGrammarMatcher(grammar);
  return shown;
}

async function maskAfter(token: number | null): Promise<string> {
  if (!matcher) throw new Error('no grammar is open');
  if (token === null) matcher.reset();
  else if (!matcher.acceptToken(token)) throw new Error(`it does not take the token ${token}`);
  const { buffer, byteOffset, byteLength } = await matcher.getNextTokenBitmask();
  return Buffer.from(buffer, byteOffset, byteLength).toString('base64');
}

answerRequests(async (task: GrammarTask) => {
  try {
    switch (task.op) {
      case 'open':
        return { shown: await open(task), isSpoiled: hasAborted() };
      case 'mask':
        return await maskAfter(task.after);
      case 'check':
        return validatorOf(task.schema)(task.text);
    }
  } catch (error) {
    throw new StagecoachError('constraint_invalid', `${reasonOf(error)}.`, '');
  }
});
