import fs from 'node:fs';
import { packagePath } from '../src/main/programs/installation.ts';

/** A folder under .cache/bench, which is made again only when its recipe has changed. */
export async function cached(
  name: string,
  recipe: readonly unknown[],
  make: (folder: string) => unknown,
): Promise<string> {
  const folder = packagePath('.cache/bench', name);
  const stamp = `${folder}.made`;
  const wanted = JSON.stringify(recipe);
  if (fs.existsSync(stamp) && fs.readFileSync(stamp, 'utf8') === wanted) return folder;
  console.error(`Making .cache/bench/${name}`);
  for (const old of [stamp, folder]) fs.rmSync(old, { recursive: true, force: true });
  fs.mkdirSync(folder, { recursive: true });
  await make(folder);
  fs.writeFileSync(stamp, wanted);
  return folder;
}

/** For the recipe of something that is made from a cached folder. */
export function recipeOf(folder: string): unknown {
  return JSON.parse(fs.readFileSync(`${folder}.made`, 'utf8'));
}

/** The text of a file of this project. */
export function sourceOf(file: string): string {
  return fs.readFileSync(packagePath(file), 'utf8');
}
