import path from 'node:path';
import { familyOfGguf } from '../../src/main/models/sources/gguf/config.ts';
import { readGgufHeader } from '../../src/main/models/sources/gguf/header.ts';
import { tokenizerOfGguf } from '../../src/main/models/sources/gguf/tokenizer.ts';
import { FolderFiles } from '../../src/main/models/sources/model-files.ts';
import { folderWith } from './folders.ts';
import { storedTokenizer } from './stored-tokenizer.ts';

/** The tokenizer of a GGUF file, which need not have weights, and the files that were made for it. */
export async function ggufTokenizer(file: string) {
  const header = await readGgufHeader(new FolderFiles(path.dirname(file)), path.basename(file));
  const made = tokenizerOfGguf(header, familyOfGguf(header).gguf, Infinity)();
  return { ...(await storedTokenizer(folderWith(made))), made };
}
