// The plain Node that a package's workers and command run on.
import fs from 'node:fs';
import path from 'node:path';
import { unzipSync } from 'fflate';
import { cachedFolder, sha256 } from './cache.ts';
import { fromCondaForge, hasMicromamba } from './conda-forge.ts';
import { download } from './download.ts';
import type { Target } from './target.ts';

/** The newest line that Debian 12's Wine runs, which the tests need. */
const VERSION = '22.22.2';
const ZIP_HASHES = {
  x64: '7c93e9d92bf68c07182b471aa187e35ee6cd08ef0f24ab060dfff605fcc1c57c',
  arm64: '380d375cf650c5a7f2ef3ce29ac6ea9a1c9d2ec8ea8e8391e1a34fd543886ab3',
};
/** Of the node.exe in the x64 zip, which conda-forge repacks unchanged. */
const X64_BINARY_HASH = 'ae1a50511be58e987483fdbc12125407443926d2d394669ade2352776e920dd3';

export interface NodeBinary {
  readonly version: string;
  readonly file: string;
  readonly licenceFile: string;
}

function checkHash(what: string, content: Uint8Array, pinned: string): void {
  const found = sha256(content);
  if (found !== pinned) {
    throw new Error(`${what} has the SHA-256 ${found}, but ${pinned} is pinned. It was not used.`);
  }
}

/** From nodejs.org, or from the mirror that NODEJS_ORG_MIRROR names. */
async function officialNode(arch: Target['arch']): Promise<NodeBinary> {
  const folder = await cachedFolder(`node-${arch}`, ZIP_HASHES[arch], async (empty) => {
    const name = `node-v${VERSION}-win-${arch}`;
    const site = process.env.NODEJS_ORG_MIRROR ?? 'https://nodejs.org/dist';
    const url = `${site.replace(/\/$/, '')}/v${VERSION}/${name}.zip`;
    const zip = await download(url, 'NODEJS_ORG_MIRROR can name a mirror.');
    checkHash(url, zip, ZIP_HASHES[arch]);
    const wanted = [`${name}/node.exe`, `${name}/LICENSE`];
    const files = unzipSync(zip, { filter: (entry) => wanted.includes(entry.name) });
    for (const [file, content] of Object.entries(files)) {
      fs.writeFileSync(path.join(empty, path.posix.basename(file)), content);
    }
  });
  const file = path.join(folder, 'node.exe');
  return { version: VERSION, file, licenceFile: path.join(folder, 'LICENSE') };
}

export async function windowsNode(arch: Target['arch']): Promise<NodeBinary> {
  if (arch !== 'x64' || !hasMicromamba()) return officialNode(arch);
  const folder = await fromCondaForge('nodejs', VERSION, arch);
  const file = path.join(folder, 'node.exe');
  checkHash(file, fs.readFileSync(file), X64_BINARY_HASH);
  return { version: VERSION, file, licenceFile: path.join(folder, 'info/licenses/LICENSE') };
}

/** The Node that runs this build, if it would also run on another machine. */
export function ownNode(): NodeBinary {
  const file = fs.realpathSync(process.execPath);
  const licenceFile = ['LICENSE', 'share/doc/nodejs/copyright', 'share/doc/node/LICENSE']
    .map((place) => path.join(file, '../..', place))
    .find((candidate) => fs.existsSync(candidate));
  const needsLibraries = Object.entries(process.config.variables).some(
    ([name, value]) => name.startsWith('node_shared') && value === true,
  );
  if (needsLibraries || licenceFile === undefined) {
    const fault = needsLibraries ? "needs this system's libraries" : 'has no licence file';
    throw new Error(
      `The Linux package ships the Node that builds it, and ${file} ${fault}. Build with a Node from nodejs.org.`,
    );
  }
  return { version: process.versions.node, file, licenceFile };
}
