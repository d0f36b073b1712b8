import { execFileSync, spawnSync } from 'node:child_process';
import fs from 'node:fs';
import path from 'node:path';
import { FuseV1Options, getCurrentFuseWire } from '@electron/fuses';
import { getConfig, validateConfiguration } from 'app-builder-lib/out/util/config/config.js';
import { DebugLogger } from 'builder-util';
import { Arch, build, Platform } from 'electron-builder';
import { afterAll, beforeEach, describe, expect, test, vi, type TestContext } from 'vitest';
import { addKernels } from '../../scripts/package/layout.ts';
import { stageModules } from '../../scripts/package/modules.ts';
import { httpBridge } from '../../src/shared/http-bridge.ts';
import { instructionSet } from '../../src/shared/kernel-library.ts';
import { orSkip } from '../support/available.ts';
import { json, serve } from '../support/cli.ts';
import { findElectron, openDisplay } from '../support/electron.ts';
import { folderWith, newFolder, ROOT, SAMPLE } from '../support/folders.ts';
import { buildInstaller, compileNsis } from '../support/installer.ts';
import { linksOf, nativeFiles } from '../support/native-files.ts';
import { packagedLinuxApp, runPackaging } from '../support/packaged.ts';
import { colourClassifier, plainPicture } from '../support/pictures.ts';
import { PIPER, piperConfig } from '../support/voices.ts';
import { SHORT } from '../support/reference.ts';
import { tinyLlama } from '../support/tiny-llama.ts';
import { openWine, windowsPath, wineVersion, type Wine } from '../support/wine.ts';

const RELEASE = newFolder();
const LAYOUT = path.join(RELEASE, 'win-unpacked');
const PICTURE = path.join(SAMPLE, 'picture.npy');
const nativeFor = (arch: string) => [
  `win32-${arch}.dll`,
  'koffi.node',
  `tokenizers.win32-${arch}-msvc.node`,
  'sodium-native.node',
  'fs-native-extensions.node',
  'libvips-42.dll',
  'onnxruntime.dll',
  'DirectML.dll',
];
const PATIENTLY = { timeout: 120_000, interval: 200 };

/** What every Windows 10 has in System32, beside the API sets. */
const WINDOWS_OWN =
  `advapi32 bcrypt bcryptprimitives crypt32 d3d12 dbghelp dnsapi dxgi iphlpapi kernel32
  ntdll ole32 oleaut32 setupapi shell32 shlwapi ucrtbase user32 userenv winhttp winmm ws2_32`.split(
    /\s+/,
  );

let layoutBuilt: Promise<unknown> | undefined;
async function buildLayout(context: TestContext) {
  await orSkip(context, () => execFileSync('micromamba', ['--version']));
  await (layoutBuilt ??= runPackaging(['win', '--layout-only', '--output', RELEASE]));
}

async function fusesOf(executable: string) {
  const wire = await getCurrentFuseWire(executable);
  const isOn = (fuse: FuseV1Options) => String.fromCharCode(wire[fuse]) === '1';
  return {
    runAsNode: isOn(FuseV1Options.RunAsNode),
    nodeOptions: isOn(FuseV1Options.EnableNodeOptionsEnvironmentVariable),
    inspect: isOn(FuseV1Options.EnableNodeCliInspectArguments),
    filePrivileges: isOn(FuseV1Options.GrantFileProtocolExtraPrivileges),
  };
}
const ALL_OFF = { runAsNode: false, nodeOptions: false, inspect: false, filePrivileges: false };

let sampleEdges: Promise<Buffer> | undefined;
/** What the sample gives when it runs from the clone. */
function expectedEdges() {
  const words = ['run', SAMPLE, '--input', PICTURE, '--output', newFolder()];
  return (sampleEdges ??= json(newFolder(), ...words).then(({ outputs }) =>
    fs.readFileSync(outputs[0].file),
  ));
}

test("the builder's config passes its schema, which refuses a misspelt key", async () => {
  const config = await getConfig(ROOT, null, null);
  await validateConfiguration(config, new DebugLogger(false));
  expect(config.nsis).toMatchObject({ perMachine: false, packElevateHelper: false });
  const misspelt = { ...config, nsis: { ...config.nsis, perMachin: false } };
  await expect(validateConfiguration(misspelt, new DebugLogger(false))).rejects.toThrow(/nsis/);
});

test('the modules and kernels for Windows on arm64 have native files for that alone', async () => {
  const app = newFolder();
  await stageModules(app, { platform: 'win32', arch: 'arm64' });
  addKernels(app, { platform: 'win32', arch: 'arm64' });
  const found = nativeFiles(app);
  expect(found.filter(({ machine }) => machine !== 'win32-arm64')).toEqual([]);
  expect(found.map(({ file }) => path.basename(file))).toEqual(
    expect.arrayContaining(nativeFor('arm64')),
  );
});

test("the kernels for Windows on arm64 export what those for x64 do, and need only Windows' own DLLs", () => {
  const [x64, arm64] = ['x64', 'arm64'].map((arch) =>
    linksOf(path.join(ROOT, `resources/kernels/win32-${arch}.dll`)),
  );
  expect(arm64.exports).toEqual(x64.exports);
  expect(arm64.exports).toContain('stagecoach_add_operators');
  const needed = arm64.imports.map(({ library }) => library.replace('.dll', ''));
  expect(WINDOWS_OWN).toEqual(expect.arrayContaining(needed));
});

describe('the Windows layout', () => {
  beforeEach(buildLayout);

  test('has native files for Windows on x64 alone', () => {
    const found = nativeFiles(LAYOUT);
    expect(found.filter(({ machine }) => machine !== 'win32-x64')).toEqual([]);
    expect(found.map(({ file }) => path.basename(file))).toEqual(
      expect.arrayContaining(['node.exe', ...nativeFor('x64')]),
    );
    const kernels = fs.readdirSync(path.join(LAYOUT, 'resources/app/resources/kernels'));
    expect(kernels).toEqual(['quantize.wasm', 'win32-x64.dll']);
  });

  test("imports only Windows' own DLLs and shipped ones that have the functions", () => {
    const node = path.join(LAYOUT, 'resources/node');
    const shippedIn = (folder: string, library: string) =>
      fs
        .readdirSync(folder)
        .filter((name) => name.toLowerCase() === library)
        .map((name) => path.join(folder, name))[0];
    const links = new Map(nativeFiles(LAYOUT).map(({ file }) => [file, linksOf(file)]));
    const faults = [];
    const resolved = new Set();
    for (const [file, { imports }] of links) {
      for (const { library, functions, isDelayed } of imports) {
        if (/^api-ms-win-/.test(library) || WINDOWS_OWN.includes(library.replace('.dll', ''))) {
          continue;
        }
        // An addon's hook answers for node.exe with whichever program loaded it.
        const isHost = library === 'node.exe' && isDelayed;
        // koffi's first attempt looks beside node.exe and then in System32, which may have old ones.
        const isRuntime = /^(msvcp|vcruntime|concrt)140/.test(library);
        const folders = [
          ...(isHost ? [] : [path.dirname(file)]),
          ...(isHost || isRuntime ? [node] : []),
        ];
        for (const folder of folders) {
          const exported = links.get(shippedIn(folder, library))?.exports;
          const missing = functions.filter((name) => !exported?.includes(name));
          if (!exported || missing.length > 0) faults.push({ file, library, folder, missing });
        }
        resolved.add(isDelayed ? `${library}, delayed` : library);
      }
    }
    expect(faults).toEqual([]);
    expect([...resolved]).toEqual(
      expect.arrayContaining(['msvcp140.dll', 'directml.dll, delayed']),
    );
  });

  test('has the licences of what it ships, and no tools of the build', () => {
    const notices = fs.readFileSync(path.join(LAYOUT, 'THIRD-PARTY-NOTICES.txt'), 'utf8');
    const { dependencies } = JSON.parse(fs.readFileSync(path.join(ROOT, 'package.json'), 'utf8'));
    for (const name of [...Object.keys(dependencies), 'react-dom', 'Node.js', 'ONNX Runtime']) {
      expect(notices).toMatch(new RegExp(`^${name} \\d.*\\n\\n\\S`, 'm'));
    }
    expect(notices).toContain('MICROSOFT VISUAL C++');
    expect(notices).toMatch(/^libvips \d[^=]*mozjpeg[^=]*lgpl-3\.0/m);
    const directMl = nativeFiles(LAYOUT).find(({ file }) => file.endsWith('DirectML.dll'))!.file;
    const version = /^DirectML (\S+)/m.exec(notices)![1];
    expect(fs.readFileSync(directMl).includes(`${version}+`, 0, 'utf16le')).toBe(true);
    expect(fs.readdirSync(path.join(LAYOUT, 'resources/app/node_modules'))).not.toContain('vite');
  });

  test('has its fuses set, and its stand-in is marked and goes into no zip', async () => {
    expect(await fusesOf(path.join(LAYOUT, 'Stagecoach.exe'))).toEqual(ALL_OFF);
    expect(fs.readFileSync(path.join(LAYOUT, 'NOT-A-BUILD.txt'), 'utf8')).toContain('stand-in');
    const zipping = build({
      projectDir: ROOT,
      prepackaged: LAYOUT,
      targets: Platform.WINDOWS.createTarget('zip', Arch.x64),
      config: { directories: { output: RELEASE } },
    });
    await expect(zipping).rejects.toThrow(/has a stand-in for Electron/);
    expect(fs.readdirSync(RELEASE).filter((name) => /\.(zip|exe)$/.test(name))).toEqual([]);
  });
});

describe('the Windows package under Wine', () => {
  const FOLDER = path.join(newFolder(), 'Моя папка');
  const INSTALLED = windowsPath(FOLDER);
  const OK = 1;
  const CLASSES = 'HKCU\\Software\\Classes';
  const LOGIN = 'HKCU\\Software\\Microsoft\\Windows\\CurrentVersion\\Run';
  /** Longer than an NSIS string, and with a variable that must stay one. */
  const OLD_PATH = `%USERPROFILE%\\tools;${'C:\\Программы\\x;'.repeat(100)}`;
  let wine: Wine;
  let home: string;
  let programs: Awaited<ReturnType<typeof buildInstaller>>;
  let opened: Promise<void> | undefined;
  let display: Awaited<ReturnType<typeof openDisplay>> | undefined;
  afterAll(() => display?.close());

  async function succeed(program: string, ...words: string[]) {
    const result = await wine.run(program, words);
    expect(result).toMatchObject({ code: 0 });
    return result.stdout;
  }

  /** A key and those under it, as `reg export` writes them; empty if there is no such key. */
  async function registry(key: string) {
    const file = path.join(newFolder(), 'key.reg');
    const { code } = await wine.run('reg', ['export', key, windowsPath(file)]);
    return code === 0 ? fs.readFileSync(file, 'utf16le').replace(/\\(["\\])/g, '$1') : '';
  }

  /** With its variables unexpanded. `reg export` writes such a value as hex(2). */
  async function userPath() {
    const hex = /"Path"=hex\(2\):([^"]*)/i.exec(await registry('HKCU\\Environment'))![1];
    return Buffer.from(hex.replace(/[^0-9a-f]/g, ''), 'hex')
      .toString('utf16le')
      .slice(0, -1);
  }

  const setValue = (key: string, ...words: string[]) => succeed('reg', 'add', key, ...words, '/f');
  // NSIS takes the rest of the line, unquoted. With _?= an uninstaller can be awaited.
  const installIn = (folder: string) =>
    wine.run(programs.installer, ['/S', ...`/D=${folder}`.split(' ')]);
  const uninstall = (...flags: string[]) =>
    succeed(programs.uninstaller, ...flags, ...`_?=${INSTALLED}`.split(' '));

  /** By its name, as in a terminal. WINEPATH repeats the entry that the installer added. */
  const command = (...words: string[]) =>
    wine.start('cmd', ['/c', 'stagecoach', ...words, '--json'], {
      WINEPATH: `${INSTALLED}\\bin`,
    });
  const sample = `${INSTALLED}\\resources\\app\\resources\\sample`;
  const runSample = (output: string, ...flags: string[]) =>
    command(
      ...['run', sample, ...flags],
      ...['--input', `${sample}\\picture.npy`, '--output', windowsPath(output)],
    ).ended();

  async function install() {
    display = await openDisplay();
    wine = await openWine({
      ...display.variables,
      VK_ICD_FILENAMES: '/usr/share/vulkan/icd.d/lvp_icd.x86_64.json',
      // Wine's own copies would hide a runtime that the package lacks.
      WINEDLLOVERRIDES: 'msvcp140,msvcp140_1,msvcp140_atomic_wait,vcruntime140,vcruntime140_1=n',
    });
    const [user] = fs
      .readdirSync(path.join(wine.prefix, 'drive_c/users'))
      .filter((name) => name !== 'Public');
    home = path.join(wine.prefix, 'drive_c/users', user, 'AppData/Local/Stagecoach');
    await setValue('HKCU\\Environment', '/v', 'Path', '/t', 'REG_EXPAND_SZ', '/d', OLD_PATH);
    await setValue(`${CLASSES}\\.onnx`, '/ve', '/d', 'Viewer.Model');
    programs = await buildInstaller(wine, LAYOUT);
    expect(await installIn(INSTALLED)).toMatchObject({ code: 0 });
  }

  beforeEach(async (context) => {
    await orSkip(context, () => [wineVersion(), execFileSync('makensis', ['-VERSION'])]);
    await buildLayout(context);
    await (opened ??= install());
  });

  test('installing adds the command, invite links and "Open with", and takes over nothing', async () => {
    expect(await userPath()).toBe(`${OLD_PATH}${INSTALLED}\\bin;`);
    const opens = `\\shell\\open\\command]\r\n@=""${INSTALLED}\\Stagecoach.exe" -- "%1""`;
    const classes = await registry(CLASSES);
    expect(classes).toContain(`\\stagecoach${opens}`);
    expect(classes).toContain('"URL Protocol"=""');
    expect(classes).toContain(`\\Stagecoach.Model${opens}`);
    expect(classes).toContain('\\.onnx]\r\n@="Viewer.Model"');
    expect(classes).toContain('\\.onnx\\OpenWithProgids]\r\n"Stagecoach.Model"=""');
  });

  test('the command runs the sample on the CPU provider, with the result that Linux gives', async () => {
    const output = newFolder();
    const result = await runSample(output, '--device', 'cpu');
    expect(result).toMatchObject({ code: 0 });
    const providers = JSON.parse(result.stdout).stages.map(({ provider }) => provider);
    expect(providers).toEqual(Array(4).fill('CPUExecutionProvider'));
    expect(fs.readFileSync(path.join(output, 'edges.npy'))).toEqual(await expectedEdges());
  });

  test('the command decodes and classifies a picture', async () => {
    const photo = folderWith({ 'green.jpg': await plainPicture('green').jpeg().toBuffer() });
    const model = windowsPath(folderWith(colourClassifier()));
    expect(await command('add', model, '--name', 'colours').ended()).toMatchObject({ code: 0 });
    const input = ['--input', windowsPath(path.join(photo, 'green.jpg')), '--device', 'cpu'];
    const { stdout } = await command('run', 'colours', ...input).ended();
    expect(JSON.parse(stdout).result[0].label).toBe('green');
    await command('remove', 'colours').ended();
  });

  test('the command makes phonemes, and writes speech as MP3', async () => {
    const voice = windowsPath(folderWith({ 'v.onnx': PIPER, 'v.onnx.json': piperConfig() }));
    const output = path.join(newFolder(), 'said.mp3');
    const words = ['--text', 'Hello there.', '--output', windowsPath(output), '--device', 'cpu'];
    expect(await command('run', voice, ...words).ended()).toMatchObject({ code: 0 });
    expect(fs.readFileSync(output)[0]).toBe(0xff);
  });

  test("the gate refuses DirectML's wrong numbers", async () => {
    const { code, stdout } = await runSample(newFolder(), '--device', 'gpu', '--adapter', 'dml');
    expect(JSON.parse(stdout).error).toMatchObject({
      code: 'numeric_gate_failed',
      message: expect.stringContaining('DmlExecutionProvider'),
    });
    expect(code).toBe(1);
  });

  test(
    'the command serves a chat, also on our kernels, until an upgrade ends it and its workers and keeps all else',
    { tags: 'smoke' },
    async () => {
      const printed = async (...words: string[]) => {
        const { code, stdout, stderr } = await command(...words).ended();
        expect(code, stdout + stderr).toBe(0);
        return JSON.parse(stdout);
      };
      const [checkpoint, quantized] = [tinyLlama(), ['--quantize', 'int4', '--name', 'tiny-int4']];
      await printed('add', windowsPath(checkpoint), '--quantize', 'none');
      await printed('add', windowsPath(checkpoint), ...quantized);
      const server = command('serve', '--port', '0', '--device', 'cpu');
      const { url } = await vi.waitFor(() => JSON.parse(server.stdout()), PATIENTLY);
      const post = async (route: string, body: object, host = url) => {
        const response = await fetch(new URL(route, host), {
          method: 'POST',
          headers: { 'content-type': 'application/json' },
          body: JSON.stringify({ model: 'tiny', ...body, temperature: 0, ignore_eos: true }),
        });
        const reply = await response.json();
        expect(reply.error).toBeUndefined();
        return reply.choices[0];
      };
      const known = { input_ids: SHORT.prompt_ids, max_tokens: SHORT.output_ids.length };
      expect((await post('/v1/completions', known)).output_ids).toEqual(SHORT.output_ids);
      const messages = [{ role: 'user', content: 'Hello' }];
      expect(await post('/v1/chat/completions', { messages, max_tokens: 5 })).toMatchObject({
        message: { role: 'assistant', content: expect.stringMatching(/./s) },
        output_ids: { length: 5 },
      });

      const linuxHome = newFolder();
      await json(linuxHome, 'add', checkpoint, ...quantized);
      const onLinux = await serve(linuxHome, '--device', 'cpu');
      const request = { ...known, model: 'tiny-int4' };
      const answer = await post('/v1/completions', request);
      expect(answer.output_ids).toHaveLength(known.max_tokens);
      expect(answer.output_ids).toEqual(
        (await post('/v1/completions', request, onLinux.url)).output_ids,
      );
      // Node's fetch can't connect under Wine, so no command there reaches a running host.
      const bridge = httpBridge(url, /#token=(\w+)/.exec(server.stderr())![1]);
      expect((await bridge('status', {})).stages).toContainEqual(
        expect.objectContaining({ kernels: instructionSet() }),
      );

      const bystander = path.join(newFolder(), 'node.exe');
      // Not a hard link, for which Wine gives the other name.
      fs.copyFileSync(path.join(LAYOUT, 'resources/node/node.exe'), bystander);
      const waiting = wine.start(bystander, [
        '-e',
        'console.log(process.pid); setInterval(Date, 1e6)',
      ]);
      const bystanderId = await vi.waitFor(() => JSON.parse(waiting.stdout()), PATIENTLY);
      const nodeProcesses = async () => [
        ...(await succeed('wmic', 'process', 'get', 'Name'))
          .replaceAll('\0', '')
          .matchAll(/node\.exe/g),
      ];
      expect((await nodeProcesses()).length).toBeGreaterThan(2);
      await setValue(LOGIN, '/v', 'Stagecoach', '/d', 'Stagecoach.exe --hidden');
      const obsolete = path.join(FOLDER, 'resources/app/obsolete.js');
      fs.writeFileSync(obsolete, '');

      await succeed(programs.installer, '/S');
      expect(fs.existsSync(obsolete)).toBe(false);
      await server.ended();
      expect(await nodeProcesses()).toHaveLength(1);
      await succeed('taskkill', '/f', '/pid', String(bystanderId));
      expect(await userPath()).toBe(`${OLD_PATH}${INSTALLED}\\bin;`);
      expect(await registry(LOGIN)).toContain('"Stagecoach"');
      expect(await printed('models')).toMatchObject([{ name: 'tiny' }, { name: 'tiny-int4' }]);
    },
  );

  test('the installer refuses to go into the home folder', async () => {
    expect(
      await installIn(
        path.win32.join('C:', path.relative(path.join(wine.prefix, 'drive_c'), home)),
      ),
    ).toMatchObject({ code: 2 });
    expect(fs.readdirSync(home)).not.toContain('Stagecoach.exe');
  });

  test('a silent uninstaller takes back the files, PATH entry, registrations and login item, and keeps the home', async () => {
    await setValue(LOGIN, '/v', 'Stagecoach', '/d', 'Stagecoach.exe --hidden');
    fs.mkdirSync(home, { recursive: true });
    await uninstall('/S');
    expect(fs.existsSync(FOLDER)).toBe(false);
    expect(await userPath()).toBe(OLD_PATH);
    expect(await registry(LOGIN)).not.toMatch(/stagecoach/i);
    const classes = await registry(CLASSES);
    expect(classes).not.toMatch(/stagecoach/i);
    expect(classes).toContain('@="Viewer.Model"');
    expect(fs.existsSync(home)).toBe(true);
  });

  test.for([
    ['No', 7, true],
    ['Yes', 6, false],
  ] as const)(
    'an attended uninstaller asks about the home, and obeys %s',
    async ([, button, isKept]) => {
      fs.mkdirSync(home, { recursive: true });
      fs.writeFileSync(path.join(home, 'settings.json'), '{}');
      // The first question is whether to uninstall.
      const clicker = compileNsis(`SilentInstall silent
        !macro click BUTTON
          Sleep 100
          FindWindow $0 "#32770"
          GetDlgItem $1 $0 \${BUTTON}
          IntCmp $1 0 -3
          SendMessage $0 0x111 \${BUTTON} 0
        !macroend
        Section
          !insertmacro click ${OK}
          !insertmacro click ${button}
          SetErrorLevel 0
        SectionEnd`);
      await Promise.all([uninstall(), succeed(clicker)]);
      expect(fs.existsSync(home)).toBe(isKept);
    },
  );
});

describe('the Linux package', () => {
  let app: string;
  beforeEach(async (context) => {
    await orSkip(context, findElectron);
    app = await packagedLinuxApp();
  });

  test('has its fuses set, and native files for this machine alone', async () => {
    expect(await fusesOf(app)).toEqual(ALL_OFF);
    const machines = new Set(nativeFiles(path.dirname(app)).map(({ machine }) => machine));
    expect([...machines]).toEqual([`linux-${process.arch}`]);
  });

  test('finds its kernels', () => {
    const words = ['devices', '--json', '--home', newFolder()];
    const devices = execFileSync(path.join(app, '../bin/stagecoach'), words, { encoding: 'utf8' });
    expect(JSON.parse(devices).kernels).toEqual({ name: instructionSet(), reason: null });
  });

  test('registers itself for one user, whose command then runs the sample; and undoes that', async () => {
    const user = newFolder();
    const env = { HOME: user, PATH: '/usr/bin:/bin' };
    const register = (...words: string[]) =>
      execFileSync(path.join(app, '../register.sh'), words, { env });
    const entry = path.join(user, '.local/share/applications/stagecoach.desktop');
    const command = path.join(user, '.local/bin/stagecoach');
    register();
    expect(fs.readFileSync(entry, 'utf8')).toContain(`Exec="${fs.realpathSync(app)}" -- %U`);
    const output = newFolder();
    const words = ['run', SAMPLE, '--input', PICTURE, '--output', output];
    expect(spawnSync(command, words, { env, encoding: 'utf8' })).toMatchObject({ status: 0 });
    expect(fs.readFileSync(path.join(output, 'edges.npy'))).toEqual(await expectedEdges());
    register('--remove');
    expect([entry, command].filter((file) => fs.existsSync(file))).toEqual([]);
  });
});
