// The baseline's process: a plain generation loop over onnxruntime-node's JavaScript binding.
import { InferenceSession, Tensor } from 'onnxruntime-node';
import { PREFILL_CHUNK_TOKENS } from '../src/main/machine/estimate.ts';
import { makeFeed } from '../src/shared/decoder/feeds.ts';
import type { DecoderLayout } from '../src/shared/decoder/layout.ts';
import { peakRssBytes } from '../src/shared/peak-rss.ts';
import { valuesOf } from '../src/shared/tensor-values.ts';
import type { Timing, Trial } from './engine.ts';

export interface StockRequest {
  readonly graphPath: string;
  readonly threads: number;
  readonly layout: DecoderLayout;
  readonly trial: Trial;
}
export type StockReply = Timing & { readonly peakBytes: number };

let session: InferenceSession | undefined;

async function generate({ graphPath, threads, layout, trial }: StockRequest): Promise<StockReply> {
  const loaded = (session ??= await InferenceSession.create(graphPath, {
    intraOpNumThreads: threads,
  }));
  const inputs: Record<string, Tensor> = {};
  for (const { past, heads, size } of layout.caches)
    inputs[past] = new Tensor('float32', [], [1, heads, 0, size]);
  let position = 0;
  const step = async (ids: readonly number[]): Promise<number> => {
    inputs.input_ids = new Tensor('int64', BigInt64Array.from(ids, BigInt), [1, ids.length]);
    for (const feed of layout.feeds) {
      const tensor = makeFeed(feed, [position], ids.length);
      inputs[feed.name] = new Tensor('int64', valuesOf(tensor) as BigInt64Array, tensor.shape);
    }
    position += ids.length;
    const outputs = await loaded.run(inputs);
    for (const { past, present } of layout.caches) inputs[past] = outputs[present] as Tensor;
    const logits = outputs.logits?.data as Float32Array;
    let best = 0;
    for (let token = 1; token < logits.length; token++) {
      if ((logits[token] ?? 0) > (logits[best] ?? 0)) best = token;
    }
    return best;
  };

  const startMs = performance.now();
  let token = 0;
  while (position < trial.prompt.length)
    token = await step(trial.prompt.slice(position, position + PREFILL_CHUNK_TOKENS));
  const firstMs = performance.now();
  const tokens = [token];
  while (tokens.length < trial.newTokens) {
    token = await step([token]);
    tokens.push(token);
    // The binding frees an output only in a turn of the event loop.
    await new Promise(setImmediate);
  }
  return {
    firstTokenMs: firstMs - startMs,
    decodeMs: performance.now() - firstMs,
    tokens,
    peakBytes: peakRssBytes(),
  };
}

process.on(
  'message',
  (request: StockRequest) => void generate(request).then((reply) => process.send?.(reply)),
);
