import { execFileSync } from 'node:child_process';
import fs from 'node:fs';
import path from 'node:path';
import { packagePath } from '../../src/main/programs/installation.ts';
import { cached, sourceOf } from '../cache.ts';
import { startChild, type Child } from '../child.ts';

export const NODE_LLAMA_CPP_VERSION = '3.22.3';
export const REQUIREMENTS = 'bench/peers/requirements.txt';
const CONDA_PACKAGES = ['python=3.11', 'pytorch=2.8=cpu_generic*', 'pip'];

/** Standard output stays free for the figures. */
function run(command: string, words: readonly string[], variables: NodeJS.ProcessEnv = {}): void {
  execFileSync(command, words, { stdio: ['ignore', 2, 2], env: { ...process.env, ...variables } });
}

/** The folder of llama.cpp's libraries, which node-llama-cpp builds for each kind of processor. */
export async function installLlamaCpp(): Promise<string> {
  if (process.platform !== 'linux') throw new Error('The peers are measured on Linux only');
  const platform = `linux-${process.arch}`;
  const name = `@node-llama-cpp/${platform}`;
  const wanted = `${name}@${NODE_LLAMA_CPP_VERSION}`;
  const folder = await cached('llama-cpp', [wanted], (target) => {
    fs.writeFileSync(path.join(target, 'package.json'), '{}');
    const flags = ['--ignore-scripts', '--no-audit', '--no-fund'];
    run('npm', ['install', '--prefix', fs.realpathSync(target), ...flags, wanted]);
  });
  return path.join(folder, 'node_modules', name, 'bins', platform);
}

interface Python {
  readonly executable: string;
  readonly variables: NodeJS.ProcessEnv;
}

async function installPython(): Promise<Python> {
  const folder = await cached('python', [CONDA_PACKAGES, sourceOf(REQUIREMENTS)], (target) => {
    // micromamba refuses a folder that exists.
    fs.rmdirSync(target);
    run('micromamba', ['create', '-qy', '-p', target, '-c', 'conda-forge', ...CONDA_PACKAGES]);
    const install = ['-m', 'pip', 'install', '-q', '-r', packagePath(REQUIREMENTS)];
    run(path.join(target, 'bin/python'), install);
  });
  return {
    executable: path.join(folder, 'bin/python'),
    variables: {
      // Or a wheel loads the system's older C++ library before PyTorch asks for its own.
      LD_LIBRARY_PATH: path.join(folder, 'lib'),
      ORT_DISABLE_TELEMETRY: '1',
      PYTHONDONTWRITEBYTECODE: '1',
      HF_HUB_OFFLINE: '1',
      HF_HUB_DISABLE_TELEMETRY: '1',
    },
  };
}

/**
 * An environment for one part alone, with the packages of NAME-requirements.txt. It borrows those of
 * the common one, and changes none of them.
 */
async function installOwn(name: string): Promise<Python> {
  const { executable, variables } = await installPython();
  const requirements = `bench/peers/${name}-requirements.txt`;
  const recipe = [sourceOf(REQUIREMENTS), sourceOf(requirements)];
  const folder = await cached(`python-${name}`, recipe, (target) => {
    run(executable, ['-m', 'venv', '--system-site-packages', target]);
    const install = ['-m', 'pip', 'install', '-q', '--no-compile', '-r', packagePath(requirements)];
    run(path.join(target, 'bin/python'), install);
  });
  return { executable: path.join(folder, 'bin/python'), variables };
}

/** Gives what it prints. Its standard error is shown only if it fails. */
export function runPython(...words: string[]): Promise<string> {
  return runPythonIn(undefined, words);
}

/** The same, in a part's own environment. */
export async function runPythonIn(
  environment: string | undefined,
  words: string[],
): Promise<string> {
  const { executable, variables } = await (environment ? installOwn(environment) : installPython());
  const options = { env: { ...process.env, ...variables }, maxBuffer: Infinity };
  return execFileSync(executable, words, { ...options, stdio: 'pipe', encoding: 'utf8' });
}

/** Starts one of this folder's scripts, which takes its options as JSON. */
export async function startPython(
  script: string,
  options: object,
  environment?: string,
): Promise<Child> {
  const { executable, variables } = await (environment ? installOwn(environment) : installPython());
  const words = [packagePath('bench/peers', script), JSON.stringify(options)];
  return startChild(executable, words, variables);
}
