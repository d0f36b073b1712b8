import { Blobs } from '../../src/main/models/blobs.ts';
import { storeTokenizer } from '../../src/main/models/sources/language-files.ts';
import { FolderFiles } from '../../src/main/models/sources/model-files.ts';
import { readVocabulary } from '../../src/main/tasks/text/vocabulary.ts';
import { newFolder } from './folders.ts';

/** A folder's tokenizer, stored as an import stores it and then loaded. */
export async function storedTokenizer(folder: string) {
  const blobs = new Blobs(newFolder());
  const stored = await storeTokenizer({ files: new FolderFiles(folder), blobs } as never, 'model');
  const files = {
    tokenizerFile: blobs.pathOf(stored.tokenizer.hash),
    configFile: blobs.pathOf(stored.tokenizer_config.hash),
  };
  return { ...(await readVocabulary(files)), files, endTokens: stored.end_tokens };
}
