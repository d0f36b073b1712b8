import { spawn } from 'node:child_process';
import { once } from 'node:events';
import path from 'node:path';
import { onTestFailed, onTestFinished } from 'vitest';
import type { Bridge } from '../../src/shared/bridge.ts';
import type { Settings } from '../../src/shared/settings.ts';
import { newFolder, ROOT } from './folders.ts';
import type { Namespace } from './namespaces.ts';

interface Message {
  id?: number;
  result?: unknown;
  error?: object;
  line?: string;
  isSprung?: boolean;
}

/** A host inside a namespace, until the test ends. See host-main.js. */
export async function hostIn(pc: Namespace, flags: Partial<Settings>, home = newFolder()) {
  const main = path.join(ROOT, 'test/support/host-main.js');
  const [command, ...words] = [...pc.enter, process.execPath, main, home, JSON.stringify(flags)];
  const child = spawn(command, words, { stdio: ['ignore', 'inherit', 'inherit', 'ipc'] });
  const exited = once(child, 'exit');
  const kill = () => (child.kill('SIGKILL'), exited);
  const state = { log: [] as string[], sprung: 0, lastId: 0 };
  onTestFinished(() => kill().then(() => {}));
  onTestFailed(() => console.error(`${flags.name}:\n${state.log.slice(-20).join('\n')}`));
  const waiting = new Map<number, (message: Message) => void>();
  child.on('message', (message: Message) => {
    if (message.line) state.log.push(`${new Date().toISOString()} ${message.line}`);
    if (message.isSprung) state.sprung += 1;
    waiting.get(message.id!)?.(message);
  });
  const reply = async (id: number) => {
    const { result, error } = await Promise.race([
      new Promise<Message>((resolve) => waiting.set(id, resolve)),
      exited.then((): Message => ({ error: { message: 'The host has exited.' } })),
    ]);
    if (error) throw Object.assign(new Error(), error);
    return result;
  };
  const ask = (name: string, ...parameters: unknown[]) => {
    child.send({ id: ++state.lastId, command: name, parameters });
    return reply(state.lastId);
  };
  await reply(0);
  const call = ((name, parameters) => ask('call', name, parameters)) as Bridge;
  return {
    ...{ home, child, state, kill, ask, call },
    status: () => call('status', {}),
    async greedy(promptIds: number[]) {
      const body = {
        model: 'tiny',
        input_ids: promptIds,
        max_tokens: 24,
        temperature: 0,
        ignore_eos: true,
      };
      return (await call('chat', body)).output_ids;
    },
  };
}
