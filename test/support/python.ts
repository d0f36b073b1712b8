import { execFile } from 'node:child_process';
import fs from 'node:fs';
import path from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { promisify } from 'node:util';
import { tryLock } from 'fs-native-extensions';
import { ROOT } from './folders.ts';

const ENVIRONMENT = path.join(ROOT, '.cache/python');
const PYTHON = path.join(ENVIRONMENT, 'bin/python');
const REQUIREMENTS = path.join(ROOT, 'test/support/requirements.txt');
const REFERENCES = path.join(ROOT, '.cache/python-references');
const REFERENCE_REQUIREMENTS = path.join(ROOT, 'test/support/reference-requirements.txt');

async function run(command: string, ...words: string[]) {
  const env = {
    // Or a wheel loads the system's older C++ library before PyTorch asks for its own.
    ...(path.basename(command) === 'python' && { LD_LIBRARY_PATH: path.join(ENVIRONMENT, 'lib') }),
    ...process.env,
    ORT_DISABLE_TELEMETRY: '1',
    HF_HUB_DISABLE_TELEMETRY: '1',
    HF_HOME: path.join(ROOT, '.cache/hf'),
  };
  return (await promisify(execFile)(command, words, { env, maxBuffer: 2 ** 28 })).stdout;
}

/** Makes a folder under .cache, unless it was made from the same recipe before. */
export async function cached(folder: string, recipeFile: string, make: () => Promise<unknown>) {
  const recipe = fs.readFileSync(recipeFile, 'utf8');
  const stamp = `${folder}.made`;
  fs.mkdirSync(path.dirname(folder), { recursive: true });
  // Another test file may be making it.
  const lock = fs.openSync(`${folder}.lock`, 'w');
  try {
    while (!tryLock(lock)) await sleep(500);
    if (fs.existsSync(stamp) && fs.readFileSync(stamp, 'utf8') === recipe) return;
    fs.rmSync(folder, { recursive: true, force: true });
    await make();
    fs.writeFileSync(stamp, recipe);
  } finally {
    fs.closeSync(lock);
  }
}

let installed: Promise<void> | undefined;

/** Runs Python with the packages of requirements.txt. */
export async function python(...words: string[]) {
  await (installed ??= cached(ENVIRONMENT, REQUIREMENTS, async () => {
    await run(
      'micromamba',
      'create',
      '-qy',
      '-p',
      ENVIRONMENT,
      '-c',
      'conda-forge',
      'python=3.11',
      'pytorch=2.8=cpu_generic*',
      'torchvision=0.24=cpu*',
      'pip',
    );
    await run(PYTHON, '-m', 'pip', 'install', '-q', '--no-compile', '-r', REQUIREMENTS);
  }));
  return run(PYTHON, ...words);
}

let referencesInstalled: Promise<void> | undefined;

/**
 * Runs Python with the packages of reference-requirements.txt. The exporters need an older
 * transformers, so these lie in an environment of their own, which borrows PyTorch from theirs.
 */
export async function referencePython(...words: string[]) {
  const program = path.join(REFERENCES, 'bin/python');
  await (referencesInstalled ??= cached(REFERENCES, REFERENCE_REQUIREMENTS, async () => {
    await python('-m', 'venv', '--system-site-packages', REFERENCES);
    await run(program, '-m', 'pip', 'install', '-q', '--no-compile', '-r', REFERENCE_REQUIREMENTS);
  }));
  return run(program, ...words);
}

/** The folder that export-models.py writes for a layout. */
export async function exported(layout: 'optimum' | 'merged' | 'genai' | 'community' | 'resnet') {
  if (layout === 'community') await exported('optimum');
  const folder = path.join(ROOT, '.cache/exports', layout);
  const script = path.join(ROOT, 'test/support/export-models.py');
  await cached(folder, script, () => python(script, layout, folder));
  return folder;
}
