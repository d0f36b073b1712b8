// For scripts/record-reference.py: writes each tiny checkpoint into a folder of its own.
import fs from 'node:fs';
import path from 'node:path';
import { tinyCheckpoint, VARIANTS } from './tiny-checkpoint.ts';

for (const [variant, options] of Object.entries(VARIANTS)) {
  const folder = path.join(process.argv[2], variant);
  fs.mkdirSync(folder, { recursive: true });
  for (const [name, content] of Object.entries(tinyCheckpoint(options))) {
    fs.writeFileSync(
      path.join(folder, name),
      content instanceof Uint8Array ? content : JSON.stringify(content),
    );
  }
}
