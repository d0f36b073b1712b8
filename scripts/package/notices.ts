// The text of THIRD-PARTY-NOTICES.txt. Electron's and Chromium's licences come as files of their own.
import fs from 'node:fs';
import path from 'node:path';
import { packagePath } from '../../src/main/programs/installation.ts';
import { messageOf } from '../../src/shared/errors.ts';
import { download } from './download.ts';
import { isLibvipsTerms, LICENCE_FILE } from './modules.ts';
import type { NodeBinary } from './node-binary.ts';
import type { ShippedPlugin } from './plugins.ts';
import type { VisualCpp } from './visual-cpp.ts';

/** Of the DirectML.dll in onnxruntime-node. A test compares them. */
const DIRECTML_VERSION = '1.15.4';

interface Notice {
  readonly title: string;
  readonly text: string;
  /** Further terms, which no package carries. */
  readonly addresses?: readonly string[];
}

interface Manifest {
  readonly name: string;
  readonly version: string;
  readonly license?: string;
}

const read = (file: string): string => fs.readFileSync(file, 'utf8').trim();
const manifestOf = (folder: string): Manifest =>
  JSON.parse(read(path.join(folder, 'package.json'))) as Manifest;

function mitTerms(holder: string): string {
  return read(packagePath('LICENSE')).replace(/^Copyright .*$/m, `Copyright (c) ${holder}`);
}

function packageNotice(
  { name, version, license = 'no licence named' }: Manifest,
  text = '',
): Notice {
  const withoutText =
    license === 'MIT'
      ? mitTerms(`the authors of ${name}`)
      : 'The package carries no licence file. The terms that it names are at https://spdx.org/licenses/.';
  return { title: `${name} ${version} (${license})`, text: text === '' ? withoutText : text };
}

function installedPackage(folder: string): Notice {
  const texts = fs
    .readdirSync(folder, { recursive: true, withFileTypes: true })
    .filter((entry) => entry.isFile() && LICENCE_FILE.test(entry.name))
    .map((entry) => path.join(entry.parentPath, entry.name))
    .filter(
      (file) =>
        !path.relative(folder, file).includes('node_modules') && !/\.[cm]?js(on)?$/.test(file),
    );
  return packageNotice(manifestOf(folder), texts.map(read).join('\n\n'));
}

/** Vite lists the libraries that it bundled into the UI. */
function bundledPackages(): Notice[] {
  const listed = JSON.parse(read(packagePath('dist/renderer/licences.json'))) as (Manifest & {
    identifier?: string;
    text?: string;
  })[];
  return listed.map((entry) => packageNotice({ ...entry, license: entry.identifier }, entry.text));
}

function runtimeNotice(): Notice {
  const { version } = manifestOf(packagePath('node_modules/onnxruntime-node'));
  return {
    title: `ONNX Runtime ${version} (MIT), and the libraries built into it`,
    text: mitTerms('Microsoft Corporation'),
    addresses: [
      `https://raw.githubusercontent.com/microsoft/onnxruntime/v${version}/ThirdPartyNotices.txt`,
    ],
  };
}

/** The WebAssembly in @bokuweb/zstd-wasm. */
const ZSTD_NOTICE: Notice = {
  title: 'Zstandard (BSD-3-Clause)',
  text: 'Copyright (c) Meta Platforms, Inc. and affiliates.',
  addresses: ['https://raw.githubusercontent.com/facebook/zstd/dev/LICENSE'],
};

/** The LGPL asks for its text, for the sources, and that a user can replace the library. */
function libvipsNotice(folder: string): Notice {
  const versions = JSON.parse(read(path.join(folder, 'versions.json'))) as Record<string, string>;
  const listed = Object.entries(versions).map((entry) => entry.join(' '));
  return {
    title: `libvips ${versions.vips ?? ''} (LGPL-3.0-or-later), and the libraries built into it`,
    text: [
      read(path.join(folder, 'README.md')),
      `Their versions: ${listed.join(', ')}.`,
      `They are unchanged, and lie as shared libraries in resources/app/node_modules/${manifestOf(folder).name}/lib, where you may replace them.`,
      'https://github.com/lovell/sharp-libvips names their sources, and has the scripts that build them.',
    ].join('\n\n'),
    addresses: ['lgpl', 'gpl'].map((name) => `https://www.gnu.org/licenses/${name}-3.0.txt`),
  };
}

const GNU_LICENCES = 'https://www.gnu.org/licenses';

/** The WebAssembly that reads and writes sound, and that makes phonemes. */
function soundNotices(): Notice[] {
  const placeOf = (name: string): string =>
    `resources/app/node_modules/${name} (version ${manifestOf(packagePath('node_modules', name)).version})`;
  const program = (file: string, name: string, source: string): string =>
    [
      `resources/app/dist/main/programs/gpl/${file} runs it, unchanged, from ${placeOf(name)}.`,
      'That is a separate program, which Stagecoach starts and exchanges messages with. The program as a whole is',
      'under the licence above, and comes with no warranty. Our part of it is also under the MIT licence, and is',
      `shipped as source. The source of the rest, with the scripts that build it, is at ${source}.`,
    ].join('\n');
  return [
    {
      title: 'The phoneme program, with eSpeak NG (GPL-3.0-or-later)',
      text: program(
        'espeak.js',
        '@echogarden/espeak-ng-emscripten',
        'https://github.com/echogarden-project/espeak-ng, in the branch "fork"',
      ),
    },
    {
      title: 'The AAC program, with FAAD2 (GPL-2.0)',
      text: `Code from FAAD2 is copyright (c) Nero AG, www.nero.com\n\n${program(
        'aac.js',
        '@audio/decode-aac',
        'https://github.com/audiojs/decode, in packages/decode-aac',
      )}`,
      addresses: [`${GNU_LICENCES}/old-licenses/gpl-2.0.txt`],
    },
    {
      title: 'FFmpeg and LAME (LGPL-2.1-or-later), with Opus and Vorbis (BSD-3-Clause)',
      text: [
        `They are unchanged, and lie as WebAssembly in ${placeOf('@libav.js/variant-obsolete')}, where you may replace them.`,
        'Its files begin with their copyright notices. https://github.com/Yahweasel/libav.js names their sources, and has the scripts that build them.',
        `FFmpeg's AAC encoder lies in ${placeOf('@mediabunny/aac-encoder')}, whose source is at https://github.com/Vanilagy/mediabunny.`,
      ].join('\n'),
      addresses: [`${GNU_LICENCES}/old-licenses/lgpl-2.1.txt`],
    },
  ];
}

function windowsNotices({ licenceFile }: VisualCpp): Notice[] {
  const proprietary = "Copyright (c) Microsoft Corporation. Under Microsoft's own licence terms.";
  return [
    {
      title: `DirectML ${DIRECTML_VERSION} (DirectML.dll)`,
      text: `${proprietary} It may be passed on only as part of an application.`,
      addresses: [
        `https://api.nuget.org/v3-flatcontainer/microsoft.ai.directml/${DIRECTML_VERSION}/license`,
      ],
    },
    {
      title: 'DirectX Shader Compiler (dxcompiler.dll)',
      text: 'Copyright (c) Microsoft Corporation and the LLVM authors. Under the University of Illinois/NCSA licence.',
      addresses: [
        'https://raw.githubusercontent.com/microsoft/DirectXShaderCompiler/main/LICENSE.TXT',
      ],
    },
    {
      title: 'Microsoft Visual C++ runtime',
      text:
        licenceFile === undefined
          ? `${proprietary} See https://visualstudio.microsoft.com/license-terms/.`
          : read(licenceFile),
    },
  ];
}

export function pluginNotice({ title, version, terms, folder }: ShippedPlugin): Notice {
  const texts = fs.readdirSync(folder).filter((file) => LICENCE_FILE.test(file));
  const place = ['resources/app/resources', ...folder.split(path.sep).slice(-3)].join('/');
  return {
    title: `${title} ${version}`,
    text: [
      `It lies unchanged in ${place}, as a part of Stagecoach. By using it you accept ${terms}.`,
      ...texts.map((file) => read(path.join(folder, file))),
    ].join('\n\n'),
  };
}

async function quote(address: string): Promise<string> {
  try {
    const text = await download(address, 'The notices give only its address.');
    return `From ${address}:\n\n${text.toString().trim()}`;
  } catch (error) {
    console.warn(messageOf(error));
    return `See ${address}`;
  }
}

export interface Shipped {
  readonly packages: readonly string[];
  readonly plugins: readonly ShippedPlugin[];
  readonly node: NodeBinary;
  readonly visualCpp?: VisualCpp;
}

/** Offline, terms that no package carries are given by their address. */
export async function thirdPartyNotices(shipped: Shipped, isOnline: boolean): Promise<string> {
  const notices: Notice[] = [
    { title: `Node.js ${shipped.node.version}`, text: read(shipped.node.licenceFile) },
    runtimeNotice(),
    ZSTD_NOTICE,
    ...soundNotices(),
    ...(shipped.visualCpp ? windowsNotices(shipped.visualCpp) : []),
    ...shipped.plugins.map(pluginNotice),
    ...shipped.packages.filter((folder) => isLibvipsTerms(folder)).map(libvipsNotice),
    ...shipped.packages.map(installedPackage),
    ...bundledPackages(),
  ];
  const sections = new Map<string, string>();
  for (const { title, text, addresses = [] } of notices) {
    const further = isOnline
      ? await Promise.all(addresses.map(quote))
      : addresses.map((address) => `See ${address}`);
    sections.set(title, [`${'='.repeat(80)}\n${title}`, text, ...further].join('\n\n'));
  }
  const opening =
    "Stagecoach contains the software below. Electron's licence is in LICENSE.electron.txt, and\n" +
    "Chromium's are in LICENSES.chromium.html. Stagecoach's own is resources/app/LICENSE.";
  return `${[opening, ...sections.values()].join('\n\n')}\n`;
}
