import { spawn, type ChildProcessWithoutNullStreams } from 'node:child_process';
import { once } from 'node:events';
import os from 'node:os';
import path from 'node:path';
import { createInterface } from 'node:readline';
import { onTestFinished } from 'vitest';
import { folderWith } from './folders.ts';

/** It names no folder of services, so the bus starts none of the machine's programs. */
const BUS = `<busconfig><type>session</type><listen>unix:tmpdir=${os.tmpdir()}</listen>
  <policy context="default"><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy>
</busconfig>`;

/** Returns how to wait for the program's next line. It is ended with the test. */
async function linesOf(child: ChildProcessWithoutNullStreams) {
  await once(child, 'spawn');
  onTestFinished(() => void child.kill());
  let complaints = '';
  child.stderr.on('data', (piece) => (complaints += piece));
  const lines = createInterface(child.stdout)[Symbol.asyncIterator]();
  return async () => {
    const { value } = await lines.next();
    if (value === undefined) throw new Error(`${child.spawnfile} ended: ${complaints}`);
    return value as string;
  };
}

/** A session bus of the test's own, with a tray and notifications on it. */
export async function openPanel() {
  const config = path.join(folderWith({ 'bus.conf': BUS }), 'bus.conf');
  const bus = spawn('dbus-daemon', ['--nofork', '--print-address', '--config-file', config]);
  const variables = { DBUS_SESSION_BUS_ADDRESS: await (await linesOf(bus))() };
  // Debian's Python, which is the one that has python3-gi.
  const panel = spawn('/usr/bin/python3', [path.join(import.meta.dirname, 'panel.py')], {
    env: { ...process.env, ...variables },
  });
  const nextLine = await linesOf(panel);
  const click = async (label: string) => {
    panel.stdin.write(`${label}\n`);
    return JSON.parse(await nextLine());
  };
  const look = () => click('');
  await look();
  return { variables, click, look };
}
