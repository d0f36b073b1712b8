import { InvalidArgumentError, Option } from 'commander';
import { StagecoachError } from '../../../shared/errors.ts';
import { onAbort } from '../../../shared/waiting.ts';
import { frozen, Watchdog } from '../../../shared/watchdog.ts';
import { toNumber, type CommandKit } from '../kit.ts';
import { table, type Terminal } from '../terminal.ts';
import type { Measurement } from './measure.ts';

const MAX_TIMEOUT_S = 86_400;
const FIGURES = [
  'model',
  'prompt_tokens',
  'output_tokens',
  'ttft_ms',
  'tpot_ms_per_token',
  'total_latency_ms',
  'throughput_tokens_per_s',
] as const;

interface QueryOptions {
  readonly url: string;
  readonly model?: string;
  readonly maxTokens: number;
  readonly timeout: number;
  readonly apiKey?: string;
  readonly completions?: boolean;
  readonly chatFirst?: boolean;
}

function toCount(text: string): number {
  if (/^[1-9]\d{0,8}$/.test(text.trim())) return Number(text);
  throw new InvalidArgumentError('Expected a whole number above 0.');
}

function toSeconds(text: string): number {
  const seconds = toNumber(text);
  if (seconds > 0 && seconds <= MAX_TIMEOUT_S) return seconds;
  throw new InvalidArgumentError(`Expected more than 0 seconds, and at most ${MAX_TIMEOUT_S}.`);
}

export function addQueryCommand(
  { program, define, terminal }: CommandKit,
  signal: AbortSignal,
): void {
  define(
    program,
    'query <PROMPT>',
    'stream one answer from any OpenAI-compatible server, and time it',
  )
    .requiredOption('--url <URL>', "the server's base address, or HOST:PORT")
    .option('--model <NAME>', "by default the server's first")
    .option('--max-tokens <N>', 'the longest answer', toCount, 256)
    .option('--timeout <SECONDS>', 'for the whole query', toSeconds, 300)
    .option('--api-key <KEY>', 'sent as a bearer token')
    .option('--completions', 'ask /completions only; by default chat is tried if that fails')
    .addOption(
      new Option(
        '--chat-first',
        'ask chat, and /completions if there is no chat template',
      ).conflicts('completions'),
    )
    .action((prompt: string, options: QueryOptions) => query(terminal, signal, prompt, options));
}

async function query(
  terminal: Terminal,
  interrupted: AbortSignal,
  prompt: string,
  options: QueryOptions,
): Promise<void> {
  // Loaded only now, so that the other commands start without an HTTP client.
  const { baseUrlOf, Server } = await import('./server.ts');
  const { measure } = await import('./measure.ts');
  const ending = new AbortController();
  const server = new Server(baseUrlOf(options.url), options.apiKey, ending.signal);
  const deadline = setTimeout(() => {
    const message = `${server.baseUrl} did not finish its answer within ${options.timeout} s.`;
    const remedy = 'Raise --timeout, or lower --max-tokens.';
    ending.abort(new StagecoachError('timed_out', message, remedy));
  }, 1000 * options.timeout);
  onAbort(interrupted, () => ending.abort());
  const shown: string[] = [];
  const onText = (text: string): void => {
    shown.push(text);
    terminal.onEvent({ type: 'text', text });
  };
  const fallbacks = options.chatFirst ? 'chat_first' : 'completions_first';
  const watchdog = new Watchdog(() => ending.abort(frozen(`The server at ${server.baseUrl}`)));
  try {
    // Another maker's server may answer nothing else while it generates. The query tells of a failure.
    if (await server.ping().catch(() => false)) watchdog.probe = () => server.ping();
    else watchdog.stop();
    const model = options.model ?? (await server.firstModel());
    const question = { model, prompt, maxTokens: options.maxTokens, onText };
    const result = await measure(
      server,
      question,
      options.completions ? 'completions_only' : fallbacks,
    );
    terminal.result(result, `\n\n${describe(result)}`);
  } catch (error) {
    if (shown.length > 0) terminal.onEvent({ type: 'text', text: '\n' });
    ending.signal.throwIfAborted();
    throw error;
  } finally {
    clearTimeout(deadline);
    watchdog.stop();
    await server.close();
  }
}

function describe(result: Measurement): string {
  const shown = (value: string | number | null): string =>
    typeof value === 'number' ? String(Math.round(value * 100) / 100) : (value ?? 'unknown');
  return table(FIGURES.map((name) => [name, shown(result[name])]));
}
