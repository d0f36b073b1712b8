// The program that looks into other programs' stores: a child process, since a drive may not answer.
import fs from 'node:fs';
import type { StoreEnvironment, StoreId } from '../../../../shared/discover.ts';
import { codeOf, StagecoachError } from '../../../../shared/errors.ts';
import { answerRequests } from '../../../programs/program.ts';
import { hubCache } from './hub-cache.ts';
import { lmStudio } from './lm-studio.ts';
import { ollama } from './ollama.ts';
import type { Preview } from './preview.ts';
import type { Held, OtherStore } from './store.ts';

const STORES: Record<StoreId, OtherStore> = { ollama, lmstudio: lmStudio, huggingface: hubCache };

export interface StoreCalls {
  folders: (store: StoreId, environment: StoreEnvironment) => string[];
  list: (store: StoreId, folder: string) => { realFolder: string; models: Held[] };
  preview: (source: string) => Promise<Preview>;
}

const CALLS: StoreCalls = {
  folders: (store, environment) => [...new Set(STORES[store].folders(environment))],
  list: (store, folder) => listed(STORES[store], folder),
  // Most of this program's start would go into loading the import's code, which many PCs never need.
  preview: async (source) => (await import('./preview.ts')).previewOf(source),
};

function listed(store: OtherStore, folder: string): ReturnType<StoreCalls['list']> {
  try {
    // A folder that is there but closed to this user is worth a word, unlike one that is missing.
    fs.opendirSync(folder).closeSync();
  } catch (error) {
    if (codeOf(error) === 'EACCES' || codeOf(error) === 'EPERM') {
      const message = `This user may not read the folder ${folder}.`;
      throw new StagecoachError('file_unreadable', message, 'Give it the right to read there.');
    }
    return { realFolder: folder, models: [] };
  }
  return { realFolder: fs.realpathSync(folder), models: store.list(folder) };
}

answerRequests(({ name, parameters }: { name: keyof StoreCalls; parameters: never[] }) =>
  (CALLS[name] as (...given: never[]) => unknown)(...parameters),
);
