// For scripts/record-stateless.py: writes each tiny checkpoint without state, and its inputs, into ROOT/NAME.
import fs from 'node:fs';
import path from 'node:path';
import { STATELESS, statelessFiles } from './tiny-stateless.ts';

for (const [name, { inputs }] of Object.entries(STATELESS)) {
  const folder = path.join(process.argv[2], name);
  fs.mkdirSync(folder);
  for (const [file, content] of Object.entries({ ...statelessFiles(name), 'inputs.json': inputs }))
    fs.writeFileSync(
      path.join(folder, file),
      content instanceof Uint8Array ? content : JSON.stringify(content),
    );
}
