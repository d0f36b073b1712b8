import { bytesOf } from '../../src/shared/tensor.ts';

export const floatsIn = (bytes: Uint8Array) => new Float32Array(new Uint8Array(bytes).buffer);

/** The largest difference, as a share of the largest value. */
export function deviation(actual: ArrayLike<number>, expected: ArrayLike<number>) {
  if (actual.length !== expected.length) return Infinity;
  let [worst, largest] = [0, 0];
  for (let index = 0; index < actual.length; index++) {
    worst = Math.max(worst, Math.abs(actual[index] - expected[index]));
    largest = Math.max(largest, Math.abs(expected[index]));
  }
  return worst / largest;
}

/** Headers without their `X-Meshnet-`. Null leaves one out. */
export type Fields = Record<string, string | number | null>;

/** A Meshnet client of one host. */
export function meshnetClient(url: string, width: number) {
  const send = (body: Uint8Array, fields: Fields) => {
    const all = { Dtype: 'float32', Session: 's', 'Chunk-Index': 0, 'Chunk-Total': 1, ...fields };
    const headers = Object.entries(all)
      .filter(([, value]) => value !== null)
      .map(([name, value]): [string, string] => [`X-Meshnet-${name}`, String(value)]);
    return fetch(`${url}/forward`, { method: 'POST', body: new Uint8Array(body), headers });
  };
  const bytes = async (body: Uint8Array, fields: Fields) => {
    const response = await send(body, fields);
    if (!response.ok) throw new Error(`${response.status} ${await response.text()}`);
    return new Uint8Array(await response.arrayBuffer());
  };
  return {
    send,
    bytes,
    forward: async (hidden: Float32Array, fields: Fields = {}) =>
      floatsIn(
        await bytes(bytesOf(hidden), { Shape: `1,${hidden.length / width},${width}`, ...fields }),
      ),
    infer: async (body: object) =>
      (await fetch(`${url}/v1/infer`, { method: 'POST', body: JSON.stringify(body) })).json(),
    download: (query: string) => fetch(`${url}/v1/shards/download?${query}`),
  };
}
