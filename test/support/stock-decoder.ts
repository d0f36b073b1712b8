import { InferenceSession, Tensor } from 'onnxruntime-node';

const MIN_LEAD = 0.01;

/**
 * Greedy tokens of an unsplit SmolLM2-135M export under the stock binding. They end before the
 * first step whose best token leads too narrowly to be the only right one.
 */
export async function stockGreedy(file: string, prompt: number[], count: number) {
  const session = await InferenceSession.create(file, { logSeverityLevel: 3 });
  const pasts = session.inputNames.filter((name) => name.startsWith('past_key_values'));
  let caches = Object.fromEntries(
    pasts.map((name) => [name, new Tensor('float32', [], [1, 3, 0, 64]) as Tensor]),
  );
  const longs = (values: number[]) => new Tensor('int64', values.map(BigInt), [1, values.length]);
  const answer: number[] = [];
  for (
    let ids = prompt, start = 0;
    answer.length < count;
    start += ids.length, ids = answer.slice(-1)
  ) {
    const feeds = {
      ...caches,
      input_ids: longs(ids),
      attention_mask: longs(Array(start + ids.length).fill(1)),
      position_ids: longs(ids.map((_, index) => start + index)),
      use_cache_branch: new Tensor('bool', [start > 0], [1]),
    };
    const outputs = await session.run(
      Object.fromEntries(session.inputNames.map((name) => [name, feeds[name]])),
    );
    caches = Object.fromEntries(
      pasts.map((name) => [name, outputs[name.replace('past_key_values', 'present')]]),
    );
    const logits = (outputs.logits.data as Float32Array).slice(-outputs.logits.dims[2]);
    const [second, best] = logits.toSorted().slice(-2);
    if (best - second <= MIN_LEAD) break;
    answer.push(logits.indexOf(best));
  }
  await session.release();
  return answer;
}
