// The stock binding's process: a plain generation loop over onnxruntime-node's JavaScript API.
import fs from 'node:fs';
import { createInterface } from 'node:readline';
import { InferenceSession, Tensor } from 'onnxruntime-node';
import { makeFeed } from '../../src/shared/decoder/feeds.ts';
import type { DecoderLayout } from '../../src/shared/decoder/layout.ts';
import { isKv, PREFILL_CHUNK_TOKENS } from '../../src/shared/decoder/state.ts';
import { at } from '../../src/shared/lists.ts';
import { valuesOf } from '../../src/shared/tensor-values.ts';
import { bytesOf } from '../../src/shared/tensor.ts';
import type { Timing, Trial } from '../engine.ts';
import type { LogitsRequest, PeerRequest } from './peer.ts';

export interface StockOptions {
  readonly graphPath: string;
  readonly threads: number;
  readonly layout: DecoderLayout;
}

const { graphPath, threads, layout } = JSON.parse(at(process.argv, 2)) as StockOptions;
const session = await InferenceSession.create(graphPath, { intraOpNumThreads: threads });

/** Adds tokens to a sequence, and gives the logits after the last `logitRows` of them. */
type Step = (ids: readonly number[], logitRows?: number) => Promise<Float32Array>;

function startSequence(): Step {
  const inputs: Record<string, Tensor> = {};
  for (const { past, dtype, heads, size } of layout.state.filter(isKv)) {
    const shape = [1, heads, 0, size];
    inputs[past] =
      dtype === 'float16'
        ? new Tensor(dtype, new Uint16Array(), shape)
        : new Tensor('float32', [], shape);
  }
  let position = 0;
  return async (ids, logitRows) => {
    inputs.input_ids = new Tensor('int64', BigInt64Array.from(ids, BigInt), [1, ids.length]);
    for (const feed of layout.feeds) {
      const tensor = makeFeed(feed, [position], ids.length, logitRows);
      inputs[feed.name] = new Tensor('int64', valuesOf(tensor) as BigInt64Array, tensor.shape);
    }
    position += ids.length;
    const outputs = await session.run(inputs);
    for (const { past, present } of layout.state.filter(isKv))
      inputs[past] = outputs[present] as Tensor;
    return outputs.logits?.data as Float32Array;
  };
}

function* chunksOf(tokens: readonly number[]): Generator<number[]> {
  for (let start = 0; start < tokens.length; start += PREFILL_CHUNK_TOKENS)
    yield tokens.slice(start, start + PREFILL_CHUNK_TOKENS);
}

function likeliest(logits: Float32Array): number {
  let best = 0;
  for (let token = 1; token < logits.length; token++) {
    if ((logits[token] ?? 0) > (logits[best] ?? 0)) best = token;
  }
  return best;
}

async function generate({ prompt, newTokens }: Trial): Promise<Timing> {
  const step = startSequence();
  const startMs = performance.now();
  let token = 0;
  for (const chunk of chunksOf(prompt)) token = likeliest(await step(chunk));
  const firstMs = performance.now();
  const tokens = [token];
  while (tokens.length < newTokens) {
    token = likeliest(await step([token]));
    tokens.push(token);
    // The binding frees an output only in a turn of the event loop.
    await new Promise(setImmediate);
  }
  return { firstTokenMs: firstMs - startMs, decodeMs: performance.now() - firstMs, tokens };
}

async function writeLogits({ tokens, file }: LogitsRequest): Promise<object> {
  const step = startSequence();
  fs.writeFileSync(file, '');
  for (const chunk of chunksOf(tokens))
    fs.appendFileSync(file, bytesOf(await step(chunk, chunk.length)));
  return {};
}

for await (const line of createInterface(process.stdin)) {
  const request = JSON.parse(line) as PeerRequest;
  console.log(JSON.stringify(await ('file' in request ? writeLogits(request) : generate(request))));
}
