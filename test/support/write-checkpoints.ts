// For scripts/record-reference.py: writes each tiny checkpoint of one group into a folder of its own.
import fs from 'node:fs';
import path from 'node:path';
import { HYBRIDS, tinyCheckpoint, VARIANTS, WINDOWED } from './tiny-checkpoint.ts';

const [root, group] = process.argv.slice(2);
const variants = { tiny: VARIANTS, hybrids: HYBRIDS, windowed: WINDOWED }[group];
for (const [variant, options] of Object.entries(variants)) {
  const folder = path.join(root, variant);
  fs.mkdirSync(folder, { recursive: true });
  for (const [name, content] of Object.entries(tinyCheckpoint(options))) {
    fs.writeFileSync(
      path.join(folder, name),
      content instanceof Uint8Array ? content : JSON.stringify(content),
    );
  }
}
