// LM Studio keeps a repository's files as they are, in PUBLISHER/REPOSITORY. An unfinished download
// is called downloading_NAME.part.
import path from 'node:path';
import { z } from 'zod';
import {
  attempt,
  filesBelow,
  folderModel,
  folderNamed,
  ggufModelsAmong,
  homeOf,
  smallText,
  type OtherStore,
} from './store.ts';

/** A publisher, a repository, a folder for each variant of a split model, and one more to spare. */
const DEPTH = 4;

const settingsSchema = z.object({ downloadsFolder: z.string() });

export const lmStudio: OtherStore = {
  folders(environment) {
    const user = homeOf(environment);
    const pointer = attempt(() => smallText(path.join(user, '.lmstudio-home-pointer')));
    const homes = [
      folderNamed(pointer, environment) ?? [],
      path.join(user, '.lmstudio'),
      // Early versions chose this one, on Windows too, and an update keeps it.
      path.join(user, '.cache', 'lm-studio'),
    ].flat();
    return homes.flatMap((home) => {
      const settings = attempt(() =>
        settingsSchema.parse(JSON.parse(smallText(path.join(home, 'settings.json')))),
      );
      // Choosing another folder leaves the earlier downloads where they are.
      const chosen = folderNamed(settings?.downloadsFolder, environment);
      return [chosen ?? [], path.join(home, 'models')].flat();
    });
  },

  list(root) {
    const files = filesBelow(root, DEPTH);
    const described = files.filter(({ file }) => path.basename(file) === 'config.json');
    const checkpoints = described.flatMap(({ file: config }) => {
      const folder = path.dirname(config);
      const beside = files.filter(({ file }) => path.dirname(file) === folder);
      return folderModel(folder, path.basename(folder), beside);
    });
    return [...ggufModelsAmong(files), ...checkpoints];
  },
};
