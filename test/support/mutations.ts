import fc from 'fast-check';

/** FUZZ_SEED tries other cases, and FUZZ_TIMES so many times as many. */
export const runs = (count: number) => ({
  seed: Number(process.env.FUZZ_SEED ?? 1),
  numRuns: count * Number(process.env.FUZZ_TIMES ?? 1),
  endOnFailure: true,
});

const odd = fc.oneof(
  fc.constantFrom<unknown>(undefined, null, true, [], {}, [[]], [null], { toString: 1, length: 9 }),
  fc.constantFrom(0, -1, 1, 2, 0.5, 1e-300, 2 ** 31, 2 ** 32, 2 ** 53 - 1, 1e308, NaN, -Infinity),
  fc.constantFrom('', ' ', '\0', '\ud800', '__proto__', 'constructor', '../..', 'x'.repeat(20_000)),
  fc.uint8Array({ maxLength: 40 }),
  fc.jsonValue({ maxDepth: 2 }),
);

const isBranch = (value: unknown): value is Record<string, unknown> =>
  value instanceof Object && !(value instanceof Uint8Array);

function pathsOf(value: unknown): string[][] {
  const entries = isBranch(value) ? Object.entries(value) : [];
  return [[], ...entries.flatMap(([key, inner]) => pathsOf(inner).map((path) => [key, ...path]))];
}

function replaced(value: unknown, [key, ...rest]: string[], by: unknown): unknown {
  if (key === undefined) return by;
  if (!isBranch(value)) return value;
  const copy = Array.isArray(value) ? [...value] : { ...value };
  return Object.assign(copy, { [key]: replaced(value[key], rest, by) });
}

/** A valid value, with one or two of its parts replaced by odd ones or left out. */
export function mutated(valid: unknown) {
  const change = fc.tuple(fc.constantFrom(...pathsOf(valid)), odd);
  return fc
    .oneof({ arbitrary: fc.tuple(change), weight: 3 }, fc.tuple(change, change))
    .map((changes) => changes.reduce((value, [path, by]) => replaced(value, path, by), valid));
}

/** Valid bytes, cut short or with a few of them overwritten. */
export function garbled(valid: Uint8Array) {
  const place = fc.nat(valid.length - 1);
  return fc.oneof(
    place.map((length) => Buffer.from(valid.subarray(0, length))),
    fc.array(fc.tuple(place, fc.nat(255)), { minLength: 1, maxLength: 4 }).map((changes) => {
      const bytes = Buffer.from(valid);
      for (const [offset, byte] of changes) bytes[offset] = byte;
      return bytes;
    }),
  );
}
