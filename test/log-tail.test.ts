import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { expect, onTestFinished, test } from 'vitest';
import { keepLogTail } from '../src/main/programs/program.ts';
import { isAlive } from './support/cli.ts';

test("a child's log closes after the child, even if a process that it started holds the pipe", async () => {
  const source = `
    const options = { stdio: 'inherit', detached: true };
    const helper = child_process.spawn(process.execPath, ['-e', 'setTimeout(Date, 60000)'], options);
    helper.unref();
    console.log(String(helper.pid));`;
  const child = spawn(process.execPath, ['-e', source]);
  const tail = keepLogTail(child);
  await once(child, 'close');
  const helper = Number(/Its log ends:\n(\d+)/.exec(tail())![1]);
  expect(isAlive(helper)).toBe(true);
  onTestFinished(() => void process.kill(helper));
});
