import fs from 'node:fs';
import path from 'node:path';

/** This file lies at the same depth under src/ and under dist/. */
const PACKAGE_ROOT = path.resolve(import.meta.dirname, '../../..');

export function packagePath(...parts: string[]): string {
  return path.join(PACKAGE_ROOT, ...parts);
}

export const VERSION = (
  JSON.parse(fs.readFileSync(packagePath('package.json'), 'utf8')) as { version: string }
).version;

/**
 * For a child that never uses the internet. Given extra certificates, Node takes 50 ms more to
 * start; and a child that runs strangers' graphs or templates is to hold no token.
 */
export const OFFLINE_VARIABLES = { NODE_EXTRA_CA_CERTS: undefined, HF_TOKEN: undefined };

/**
 * The plain Node binary for child processes. Electron's own won't do: its allocator kills ONNX
 * Runtime at a single allocation of 1.2 GiB.
 */
export function nodeBinary(): string {
  if (!('electron' in process.versions)) return process.execPath;
  const name = process.platform === 'win32' ? 'node.exe' : 'node';
  const shipped = packagePath('..', 'node', name);
  return fs.existsSync(shipped) ? shipped : (process.env.STAGECOACH_NODE ?? name);
}
