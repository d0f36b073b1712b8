// llama.cpp's process. Plain JavaScript, so that no TypeScript loader counts towards its memory.
import fs from 'node:fs';
import { createInterface } from 'node:readline';
import { pathToFileURL } from 'node:url';

/** node-llama-cpp holds the logits of a whole call as Maps, of some megabytes each. */
const LOGIT_ROWS_PER_CALL = 64;

const options = JSON.parse(process.argv[2] ?? '');
const { threads, flashAttention, batchSize, modelPath, useMmap } = options;
const { getLlama } = await import(pathToFileURL(options.entry).href);
const llama = await getLlama({
  gpu: false,
  build: 'never',
  skipDownload: true,
  maxThreads: threads,
  logger: (/** @type {string} */ _level, /** @type {string} */ line) => console.error(line),
});
const model = await llama.loadModel({ modelPath, useMmap });
const context = await model.createContext({
  contextSize: options.context,
  sequences: 1,
  threads,
  flashAttention,
  batchSize,
});
const sequence = context.getSequence();

/**
 * @param {import('../engine.ts').Trial} trial
 * @returns {Promise<import('../engine.ts').Timing>}
 */
async function generate({ prompt, newTokens }) {
  const tokens = [];
  const startMs = performance.now();
  let [firstMs, lastMs] = [0, 0];
  for await (const token of sequence.evaluate(prompt, { temperature: 0, yieldEogToken: true })) {
    lastMs = performance.now();
    firstMs ||= lastMs;
    if (tokens.push(token) === newTokens) break;
  }
  return { firstTokenMs: firstMs - startMs, decodeMs: lastMs - firstMs, tokens };
}

/** @param {import('./peer.ts').LogitsRequest} request */
async function writeLogits({ tokens, file }) {
  fs.writeFileSync(file, '');
  for (let start = 0; start < tokens.length; start += LOGIT_ROWS_PER_CALL) {
    const inputs = tokens
      .slice(start, start + LOGIT_ROWS_PER_CALL)
      .map((token) => [token, { generateNext: { logits: true } }]);
    for (const { next } of await sequence.controlledEvaluate(inputs)) {
      const row = new Float32Array(next.logits.size);
      for (const [token, logit] of next.logits) row[token] = logit;
      fs.appendFileSync(file, new Uint8Array(row.buffer));
    }
  }
  return {};
}

for await (const line of createInterface(process.stdin)) {
  const request = JSON.parse(line);
  await sequence.clearHistory();
  console.log(JSON.stringify(await ('file' in request ? writeLogits(request) : generate(request))));
}
