import { spawn } from 'node:child_process';
import { once } from 'node:events';
import path from 'node:path';
import { createInterface } from 'node:readline';
import { text } from 'node:stream/consumers';
import { onTestFinished } from 'vitest';
import { ROOT } from './folders.ts';

export const CLI = path.join(ROOT, 'dist/main/cli/main.js');

/** The flags of every host in a network test: nothing leaves loopback. */
export const ON_LOOPBACK = ['--discovery', 'off', '--peer-host', '127.0.0.1', '--peer-port', '0'];

/** Runs the built command to its end. */
export async function stagecoach(home: string, words: string[], { input = '', env = {} } = {}) {
  const child = spawn(process.execPath, [CLI, ...words], {
    env: { ...process.env, STAGECOACH_HOME: home, ...env },
  });
  child.stdin.end(input);
  const [stdout, stderr, [code]] = await Promise.all([
    text(child.stdout),
    text(child.stderr),
    once(child, 'exit'),
  ]);
  return { code, stdout, stderr };
}

/** The JSON of a command that must succeed. */
export async function json(home: string, ...words: string[]) {
  const { code, stdout, stderr } = await stagecoach(home, [...words, '--json']);
  if (code !== 0) throw new Error(`"${words.join(' ')}" failed: ${stdout}${stderr}`);
  return JSON.parse(stdout);
}

/** The error of a command that must fail. */
export async function failure(home: string, ...words: string[]) {
  const { code, stdout } = await stagecoach(home, [...words, '--json']);
  if (code === 0) throw new Error(`"${words.join(' ')}" succeeded: ${stdout}`);
  return JSON.parse(stdout).error;
}

/** Starts `stagecoach serve` on a free port, until the test ends. */
export const serve = (home: string, ...flags: string[]) => serveFrom(ROOT, home, ...flags);

/** The same, from the installation in a folder. */
export async function serveFrom(root: string, home: string, ...flags: string[]) {
  const child = spawn(process.execPath, [
    path.join(root, path.relative(ROOT, CLI)),
    'serve',
    '--json',
    '--home',
    home,
    '--port',
    '0',
    ...flags,
  ]);
  let log = '';
  child.stderr.on('data', (piece) => (log += piece));
  const exited = once(child, 'exit');
  const stop = async (signal: NodeJS.Signals = 'SIGTERM') => {
    child.kill(signal);
    await exited;
  };
  onTestFinished(() => stop());
  const [line] = await Promise.race([
    once(createInterface(child.stdout), 'line'),
    exited.then(() => ['{}']),
  ]);
  const { url, peer_address: peerAddress } = JSON.parse(line);
  if (!url) throw new Error(`serve failed: ${line}${log}`);
  return {
    url,
    peerAddress,
    stop,
    pid: child.pid!,
    log: () => log,
    closeLog: () => child.stderr.destroy(),
  };
}

export function isAlive(pid: number) {
  try {
    process.kill(pid, 0);
    return true;
  } catch {
    return false;
  }
}
