// What --layout-only has in place of Windows' Electron, which it must not need to download.
import fs from 'node:fs';
import path from 'node:path';
import { NtExecutable } from 'pe-library';
import { cachedFolder } from './cache.ts';
import { STAND_IN_MARKER } from './refuse-stand-in.js';
import type { Target } from './target.ts';

const NOTICE =
  'This folder only shows the layout of the Windows package. Its Stagecoach.exe is an empty\r\n' +
  'stand-in for Electron, and does not start. Do not give it out: "npm run package:win" without\r\n' +
  '--layout-only makes the real one.\r\n';
const MACHINES = { x64: 0x8664, arm64: 0xaa64 };
/** The text by which Electron's fuses are found; their format's version and number; all on. */
const FUSE_WIRE = `dL7pKGdnNz796PbbjQWNKmHXBZaB9tsX\x01\x08${'1'.repeat(8)}`;

/** A folder for electron-builder's `electronDist`. Its program has headers and no code. */
export function electronStandIn(arch: Target['arch']): Promise<string> {
  return cachedFolder(`stand-in-${arch}`, NOTICE + FUSE_WIRE, (folder) => {
    const program = NtExecutable.createEmpty(false, false);
    program.newHeader.fileHeader.machine = MACHINES[arch];
    program.setExtraData(new TextEncoder().encode(NOTICE + FUSE_WIRE));
    fs.writeFileSync(path.join(folder, 'electron.exe'), new Uint8Array(program.generate()));
    fs.writeFileSync(path.join(folder, STAND_IN_MARKER), NOTICE);
  });
}
