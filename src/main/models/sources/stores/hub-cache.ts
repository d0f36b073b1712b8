// Hugging Face's cache has a folder models--OWNER--NAME for each repository. Its snapshots/ has a folder
// for each revision, with the files that have arrived: links into blobs/, or on Windows the files
// themselves. A file in refs/ names the revision of a branch or a tag.
import fs from 'node:fs';
import path from 'node:path';
import type { StoreEnvironment } from '../../../../shared/discover.ts';
import {
  attempt,
  entriesOf,
  filesBelow,
  folderModel,
  folderNamed,
  ggufModelsAmong,
  homeOf,
  smallText,
  type Held,
  type OtherStore,
} from './store.ts';

const DEPTH = 4;

/** As huggingface_hub chooses it. */
export function hubHome(environment: StoreEnvironment): string {
  const named = (value?: string): string | undefined => folderNamed(value, environment);
  const caches = named(environment.XDG_CACHE_HOME) ?? path.join(homeOf(environment), '.cache');
  return named(environment.HF_HOME) ?? path.join(caches, 'huggingface');
}

export const hubCache: OtherStore = {
  folders(environment) {
    const named = (value?: string): string | undefined => folderNamed(value, environment);
    const own = named(environment.HF_HUB_CACHE) ?? named(environment.HUGGINGFACE_HUB_CACHE);
    return [own ?? path.join(hubHome(environment), 'hub')];
  },

  list: (cache) =>
    entriesOf(cache)
      .filter(({ file }) => path.basename(file).startsWith('models--'))
      .flatMap(({ file }) => modelsOfRepository(file)),
};

/**
 * Each commit to a repository starts a new snapshot, which gets only the files that are asked for
 * from then on. So an old snapshot counts for what no later one has.
 */
function modelsOfRepository(repository: string): Held[] {
  const name = path.basename(repository).replace(/^models--(.+?--)?/, '');
  const refs = filesBelow(path.join(repository, 'refs'), DEPTH).map(({ file }) => ({
    isMain: path.relative(repository, file) === path.join('refs', 'main'),
    revision: attempt(() => smallText(file).trim()),
  }));
  const snapshots = entriesOf(path.join(repository, 'snapshots'))
    .map(({ file, stats }) => {
      const own = refs.filter(({ revision }) => revision === path.basename(file));
      const rank = own.some(({ isMain }) => isMain) ? 2 : Math.min(own.length, 1);
      return { folder: file, rank, changedMs: stats.mtimeMs };
    })
    .sort((a, b) => b.rank - a.rank || b.changedMs - a.changedMs);

  const models: Held[] = [];
  const [places, contents] = [new Set<string>(), new Set<string>()];
  for (const { folder, rank } of snapshots) {
    const files = filesBelow(folder, DEPTH);
    for (const model of [...ggufModelsAmong(files), ...folderModel(folder, name, files)]) {
      const place = path.relative(folder, model.source);
      const content = `${attempt(() => fs.realpathSync(model.source))}`;
      // Another branch or tag was asked for by its name, and may have other weights.
      if (contents.has(content) || (rank === 0 && places.has(place))) continue;
      places.add(place);
      contents.add(content);
      models.push(model);
    }
  }
  return models;
}
