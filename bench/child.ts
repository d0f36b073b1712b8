import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { createInterface } from 'node:readline';
import { describeExit, keepLogTail } from '../src/main/programs/program.ts';

/** A program that speaks in lines of JSON. */
export interface Child {
  readonly pid: number | undefined;
  read(): Promise<unknown>;
  ask(request: object): Promise<unknown>;
  close(): Promise<void>;
}

export function startChild(
  command: string,
  words: readonly string[],
  variables: NodeJS.ProcessEnv = {},
): Child {
  const env = { ...process.env, ORT_DISABLE_TELEMETRY: '1', ...variables };
  const child = spawn(command, words, { env });
  const logTail = keepLogTail(child);
  const closed = once(child, 'close');
  const lines = createInterface(child.stdout)[Symbol.asyncIterator]();
  const read = async (): Promise<unknown> => {
    const line = await lines.next();
    if (!line.done) return JSON.parse(line.value);
    await closed;
    throw new Error(`${words.join(' ')} ${describeExit(child)}. ${logTail()}`);
  };
  return {
    pid: child.pid,
    read,
    ask(request) {
      child.stdin.write(`${JSON.stringify(request)}\n`);
      return read();
    },
    async close() {
      child.kill();
      await closed;
    },
  };
}
