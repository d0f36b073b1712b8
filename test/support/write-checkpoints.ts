// For the scripts that record references: writes each tiny checkpoint of some groups into ROOT/GROUP/NAME.
import fs from 'node:fs';
import path from 'node:path';
import { HYBRIDS, tinyCheckpoint, VARIANTS, WINDOWED } from './tiny-checkpoint.ts';

const [root, ...groups] = process.argv.slice(2);
for (const group of groups) {
  const variants =
    { tiny: VARIANTS, hybrids: HYBRIDS, windowed: WINDOWED }[group] ??
    (await import(`./families/${group}.ts`)).CHECKPOINTS;
  for (const [variant, options] of Object.entries(variants)) {
    const folder = path.join(root, group, variant);
    fs.mkdirSync(folder, { recursive: true });
    for (const [name, content] of Object.entries(tinyCheckpoint(options))) {
      fs.writeFileSync(
        path.join(folder, name),
        content instanceof Uint8Array ? content : JSON.stringify(content),
      );
    }
  }
}
