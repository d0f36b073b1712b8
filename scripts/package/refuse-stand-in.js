// electron-builder's artifactBuildStarted hook. It is JavaScript and named in the config, so that
// it also stops a hand-typed `electron-builder --prepackaged release/win-unpacked`.
import fs from 'node:fs';
import path from 'node:path';
import { getArchSuffix } from 'electron-builder';

export const STAND_IN_MARKER = 'NOT-A-BUILD.txt';

/** @param {import('electron-builder').ArtifactBuildStarted} artifact */
export default function refuseStandIn({ file, arch }) {
  const suffix = arch === null ? '' : getArchSuffix(arch);
  const layout = path.join(path.dirname(file), `win${suffix}-unpacked`);
  if (fs.existsSync(path.join(layout, STAND_IN_MARKER))) {
    throw new Error(
      `${layout} has a stand-in for Electron, so ${path.basename(file)} can't be made from it. Run "npm run package:win" without --layout-only.`,
    );
  }
}
