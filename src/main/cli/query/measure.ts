import { StagecoachError } from '../../../shared/errors.ts';
import { chunksOf, ServerError, type Chunk, type Server } from './server.ts';

export interface Question {
  readonly model: string;
  readonly prompt: string;
  readonly maxTokens: number;
  readonly onText: (text: string) => void;
}

type Order = 'completions_first' | 'chat_first' | 'completions_only';
type Endpoint = '/completions' | '/chat/completions';

export interface Measurement {
  readonly text: string;
  readonly model: string;
  readonly url: string;
  readonly finish_reason: string | null;
  /** Null if the server reports no usage. `output_tokens` then counts the chunks that had text. */
  readonly prompt_tokens: number | null;
  readonly output_tokens: number;
  /** Null for an answer without text. The time per token is null if all text came in one piece. */
  readonly ttft_ms: number | null;
  readonly tpot_ms_per_token: number | null;
  readonly total_latency_ms: number;
  readonly throughput_tokens_per_s: number;
}

/** Asks on one endpoint, and on the other if the order calls for it. Only the last try is timed. */
export async function measure(
  server: Server,
  question: Question,
  order: Order,
): Promise<Measurement> {
  const [first, second]: [Endpoint, Endpoint] =
    order === 'chat_first'
      ? ['/chat/completions', '/completions']
      : ['/completions', '/chat/completions'];
  try {
    return await measureOn(server, first, question);
  } catch (refusal) {
    if (!(refusal instanceof ServerError) || !triesOtherEndpoint(order, refusal)) throw refusal;
    return measureOn(server, second, question).catch((error: unknown) => {
      if (!(error instanceof ServerError) || error.words === refusal.words) throw error;
      throw new StagecoachError(error.code, `${refusal.message}\n${error.message}`, error.remedy);
    });
  }
}

function triesOtherEndpoint(order: Order, { code, words }: ServerError): boolean {
  if (order === 'chat_first') return /chat[ _]template/i.test(words);
  return order === 'completions_first' && code !== 'unauthorized';
}

async function measureOn(
  server: Server,
  endpoint: Endpoint,
  question: Question,
): Promise<Measurement> {
  const { model, prompt, maxTokens, onText } = question;
  const url = server.baseUrl + endpoint;
  const startMs = performance.now();
  const reply = await server.send(endpoint, {
    model,
    ...(endpoint === '/completions'
      ? { prompt }
      : { messages: [{ role: 'user', content: prompt }] }),
    max_tokens: maxTokens,
    stream: true,
    stream_options: { include_usage: true },
  });
  const arrivalsMs: number[] = [];
  const answer = { text: '', model, url, finish_reason: null as string | null };
  let usage: Chunk['usage'];
  try {
    for await (const chunk of chunksOf(url, reply)) {
      const [choice] = chunk.choices ?? [];
      const said = choice?.delta ?? choice?.message;
      const text = choice?.text ?? said?.content ?? '';
      // Thinking is no part of the answer, but its tokens take time like any.
      if (text || (said?.reasoning_content ?? said?.reasoning)) arrivalsMs.push(performance.now());
      if (text) onText(text);
      answer.text += text;
      if (chunk.model) answer.model = chunk.model;
      answer.finish_reason = choice?.finish_reason ?? answer.finish_reason;
      usage = chunk.usage ?? usage;
    }
  } catch (error) {
    // With a part of an answer shown, no other endpoint is tried.
    if (error instanceof ServerError && arrivalsMs.length > 0)
      throw new StagecoachError(error.code, error.message, "See the server's log.");
    throw error;
  }
  return { ...answer, ...figuresOf({ startMs, arrivalsMs, endMs: performance.now() }, usage) };
}

export function figuresOf(
  { startMs, arrivalsMs, endMs }: { startMs: number; arrivalsMs: number[]; endMs: number },
  usage: Chunk['usage'],
): Omit<Measurement, 'text' | 'model' | 'url' | 'finish_reason'> {
  const tokens = usage?.completion_tokens ?? arrivalsMs.length;
  const [firstMs] = arrivalsMs;
  const hasPace = firstMs !== undefined && arrivalsMs.length > 1 && tokens > 1;
  return {
    prompt_tokens: usage?.prompt_tokens ?? null,
    output_tokens: tokens,
    ttft_ms: firstMs === undefined ? null : firstMs - startMs,
    tpot_ms_per_token: hasPace ? (endMs - firstMs) / (tokens - 1) : null,
    total_latency_ms: endMs - startMs,
    throughput_tokens_per_s: (1000 * tokens) / (endMs - startMs),
  };
}
