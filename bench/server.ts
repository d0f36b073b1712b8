import { createParser } from 'eventsource-parser';
import type { MetaInfo, Usage } from '../src/main/api/openai/replies.ts';
import { packagePath } from '../src/main/programs/installation.ts';
import { startChild } from './child.ts';

export const CLI = packagePath('dist/main/cli/main.js');

/** A chat template begins every prompt with the same few tokens. */
const MOST_CACHED_WHEN_COLD = 8;
/** Chunks that come this close together were made in one step. */
const TOGETHER_MS = 1;

/** A streamed answer, timed by its client. */
export interface Answer {
  readonly text: string;
  /** The part of `text` that came with its first piece. */
  readonly firstText: string;
  readonly firstTokenMs: number;
  /** From the first text to the finishing chunk. */
  readonly decodeMs: number;
  readonly usage: Usage;
  readonly route: MetaInfo['route'];
}

/** A real `stagecoach serve`. */
export interface Server {
  readonly home: string;
  readonly url: string;
  readonly pid: number | undefined;
  readonly peerAddress: string | null;
  /** Greedily, and as a chat if there are `messages`. */
  ask(body: object): Promise<Answer>;
  /** Asks a script that `nodeFlags` preloaded, in a line of JSON. */
  askPreload(request: object): Promise<unknown>;
  close(): Promise<void>;
}

interface Chunk {
  readonly choices?: readonly { text?: string; delta?: { content?: string } }[];
  readonly usage?: Usage;
  readonly meta_info?: MetaInfo;
  readonly error?: { message: string };
}

async function ask(url: string, fields: object): Promise<Answer> {
  const route = 'messages' in fields ? 'chat/completions' : 'completions';
  const body = JSON.stringify({ temperature: 0, stream: true, ...fields });
  const startMs = performance.now();
  const response = await fetch(`${url}/v1/${route}`, { method: 'POST', body });
  if (!response.ok || !response.body) throw new Error(await response.text());
  const chunks: (Chunk & { atMs: number })[] = [];
  const parser = createParser({
    onEvent({ data }) {
      if (data !== '[DONE]')
        chunks.push({ atMs: performance.now(), ...(JSON.parse(data) as Chunk) });
    },
  });
  for await (const piece of response.body.pipeThrough(new TextDecoderStream())) parser.feed(piece);

  const textOf = ({ choices: [choice] = [] }: Chunk): string =>
    choice?.text ?? choice?.delta?.content ?? '';
  const last = chunks.at(-1);
  if (!last?.usage || !last.meta_info)
    throw new Error(last?.error?.message ?? 'The stream was cut short');
  const first = chunks.find(textOf) ?? last;
  return {
    text: chunks.map(textOf).join(''),
    firstText: chunks
      .filter(({ atMs }) => atMs <= first.atMs + TOGETHER_MS)
      .map(textOf)
      .join(''),
    firstTokenMs: first.atMs - startMs,
    decodeMs: last.atMs - first.atMs,
    usage: last.usage,
    route: last.meta_info.route,
  };
}

/** Refuses an answer that a prefix cache has helped. */
export function cold(answer: Answer): Answer {
  const { cached_tokens: count } = answer.usage.prompt_tokens_details;
  if (count > MOST_CACHED_WHEN_COLD) throw new Error(`A cold prompt had ${count} cached tokens`);
  return answer;
}

export function msPerToken({ decodeMs, usage }: Answer): number {
  return decodeMs / (usage.completion_tokens - 1);
}

/** `flags` are those of `serve`, without their dashes. With a `core`, it and its children run on that alone. */
export async function startServer(
  home: string,
  flags: Readonly<Record<string, string | number>>,
  nodeFlags: readonly string[] = [],
  core?: number,
): Promise<Server> {
  const words = Object.entries({ home, port: 0, discovery: 'off', ...flags }).flatMap(
    ([name, value]) => [`--${name}`, String(value)],
  );
  const command = [...nodeFlags, CLI, 'serve', '--json', ...words];
  const child =
    core === undefined
      ? startChild(process.execPath, command)
      : startChild('taskset', ['-c', String(core), process.execPath, ...command]);
  const ready = (await child.read()) as { url?: string; peer_address: string | null };
  const { url } = ready;
  if (url === undefined) throw new Error(`serve did not start: ${JSON.stringify(ready)}`);
  return {
    home,
    url,
    pid: child.pid,
    peerAddress: ready.peer_address,
    ask: (body) => ask(url, body),
    askPreload: (request) => child.ask(request),
    close: () => child.close(),
  };
}
