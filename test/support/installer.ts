// electron-builder's own NSIS script with our include, compiled by Debian's makensis. Its plugins
// can't be had everywhere, so they are replaced. It is 64-bit, so that wine64 runs it.
import { execFileSync } from 'node:child_process';
import fs from 'node:fs';
import path from 'node:path';
import {
  addCustomMessageFileInclude,
  createAddLangsMacro,
  LangConfigurator,
} from 'app-builder-lib/out/targets/nsis/nsisLang.js';
import { NsisScriptGenerator } from 'app-builder-lib/out/targets/nsis/nsisScriptGenerator.js';
import { nsisTemplatesDir } from 'app-builder-lib/out/targets/nsis/nsisUtil.js';
import { newFolder, ROOT } from './folders.ts';
import { windowsPath, type Wine } from './wine.ts';

/** They draw the banner, and tie shortcuts to the taskbar. */
const DROPPED_CALLS = /^\s*(SpiderBanner|WinShell)::.*$/gm;
const FLAGS = ['updated', 'force-run', 'keep-shortcuts', 'no-desktop-shortcut', 'delete-app-data'];
/** What electron-builder defines for our config. */
const DEFINES = {
  APP_64: '',
  APP_DESCRIPTION: 'Stagecoach',
  APP_FILENAME: 'stagecoach',
  APP_GUID: 'test',
  APP_INSTALLER_STORE_FILE: 'stagecoach-updater\\installer.exe',
  ONE_CLICK: '',
  PRODUCT_FILENAME: 'Stagecoach',
  PRODUCT_NAME: 'Stagecoach',
  RUN_AFTER_FINISH: '',
  SHORTCUT_NAME: 'Stagecoach',
  UNINSTALL_APP_KEY: 'test',
  UNINSTALL_DISPLAY_NAME: 'Stagecoach',
  VERSION: '0',
};

/** For 64 bits, a check for a 64-bit Windows leaves a label unused, which is warning 6012. */
const FOR_WINE = 'Target amd64-unicode\n!pragma warning disable 6012';
const AS_SHIPPED = 'Target x86-unicode';

/** Returns the program. As in electron-builder, a warning is an error. */
export function compileNsis(script: string, defines: object = {}, cwd = ROOT, target = FOR_WINE) {
  const program = path.join(newFolder(), 'program.exe');
  const words = Object.entries(defines).map(([name, value]) => `-D${name}=${value}`);
  execFileSync('makensis', ['-WX', '-V2', '-INPUTCHARSET', 'UTF8', ...words, '-'], {
    input: `${target}\nOutFile "${program}"\nSetCompress off\n${script}\n`,
    env: { ...process.env, LC_ALL: 'C.UTF-8' },
    cwd,
    stdio: ['pipe', 'inherit', 'inherit'],
  });
  return program;
}

/** An installer of `layout`, and the uninstaller that it holds. */
export async function buildInstaller(wine: Wine, layout: string) {
  const templates = newFolder();
  fs.cpSync(nsisTemplatesDir, templates, { recursive: true });
  for (const name of fs.readdirSync(templates, { recursive: true, encoding: 'utf8' })) {
    const file = path.join(templates, name);
    if (!name.endsWith('.nsh')) continue;
    fs.writeFileSync(file, fs.readFileSync(file, 'utf8').replace(DROPPED_CALLS, 'Nop'));
  }
  const header = new NsisScriptGenerator();
  const languages = new LangConfigurator({});
  const packager = { getTempFile: async (name: string) => path.join(templates, name) };
  header.include(path.join(import.meta.dirname, 'installer-plugins.nsh'));
  header.addIncludeDir(path.join(templates, 'include'));
  header.flags(FLAGS);
  createAddLangsMacro(header, languages);
  await addCustomMessageFileInclude('messages.yml', packager, header, languages);
  header.include(path.join(ROOT, 'resources/installer/installer.nsh'));
  const compile = (defines: object, target?: string) =>
    compileNsis(
      `${header.build()}!include installer.nsi`,
      { ...DEFINES, ...defines },
      templates,
      target,
    );

  const uninstaller = path.join(newFolder(), 'uninstall.exe');
  const writer = compile({ BUILD_UNINSTALLER: '', UNINSTALLER_OUT_FILE: windowsPath(uninstaller) });
  await wine.run(writer, []);
  const installer = compile({ APP_BUILD_DIR: layout, UNINSTALLER_OUT_FILE: uninstaller });
  // Only for their warnings.
  compile({ BUILD_UNINSTALLER: '', UNINSTALLER_OUT_FILE: 'unused' }, AS_SHIPPED);
  compile(
    { APP_BUILD_DIR: path.join(layout, 'bin'), UNINSTALLER_OUT_FILE: uninstaller },
    AS_SHIPPED,
  );
  return { installer, uninstaller };
}
