// For the scripts that record references: writes each tiny checkpoint of some groups into ROOT/GROUP/NAME.
// In the group "adapters", each has its adapter in the subfolder "adapter".
import fs from 'node:fs';
import path from 'node:path';
import { ADAPTERS, tinyAdapter } from './tiny-adapter.ts';
import { HYBRIDS, tinyCheckpoint, VARIANTS, WINDOWED } from './tiny-checkpoint.ts';

function write(folder: string, files: object) {
  fs.mkdirSync(folder, { recursive: true });
  for (const [name, content] of Object.entries(files))
    fs.writeFileSync(
      path.join(folder, name),
      content instanceof Uint8Array ? content : JSON.stringify(content),
    );
}

const [root, ...groups] = process.argv.slice(2);
for (const group of groups) {
  const variants =
    { tiny: VARIANTS, hybrids: HYBRIDS, windowed: WINDOWED, adapters: ADAPTERS }[group] ??
    (await import(`./families/${group}.ts`)).CHECKPOINTS;
  for (const [variant, options] of Object.entries(variants)) {
    const folder = path.join(root, group, variant);
    write(folder, tinyCheckpoint(group === 'adapters' ? options.base : options));
    if (group === 'adapters') write(path.join(folder, 'adapter'), tinyAdapter(options));
  }
}
