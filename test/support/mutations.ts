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

/** The keys that lead to each value inside `value`, but for protobuf's own marks. */
function pathsIn(value: unknown): string[][] {
  return (isBranch(value) ? Object.entries(value) : [])
    .filter(([key]) => key !== '$typeName' && key !== 'case')
    .flatMap(([key, inner]) => [[key], ...pathsIn(inner).map((rest) => [key, ...rest])]);
}

function replaced(value: unknown, [key, ...rest]: string[], by: unknown): unknown {
  if (key === undefined) return by;
  if (!isBranch(value)) return value;
  const copy = Array.isArray(value) ? [...value] : { ...value };
  return Object.assign(copy, { [key]: replaced(value[key], rest, by) });
}

/** A valid value, with one or two of its parts replaced by odd ones or left out. */
export function mutated(valid: unknown) {
  const change = fc.tuple(fc.constantFrom([], ...pathsIn(valid)), odd);
  return fc
    .oneof({ arbitrary: fc.tuple(change), weight: 3 }, fc.tuple(change, change))
    .map((changes) => changes.reduce((value, [path, by]) => replaced(value, path, by), valid));
}

/** A file with a few bytes changed, put in or taken out among its first `reach`, or cut short. */
export function damagedBytes(file: Uint8Array, reach = file.length) {
  const byte = fc.oneof(fc.nat(255), fc.constantFrom(0, 0x7f, 0x80, 0xff, 0x2d, 0x39));
  const place = fc.noBias(fc.nat(reach - 1));
  const change = fc.oneof(
    { weight: 4, arbitrary: fc.tuple(place, fc.constant(1), fc.tuple(byte)) },
    { weight: 1, arbitrary: fc.tuple(place, fc.nat(4), fc.array(byte, { maxLength: 10 })) },
  );
  const changed = fc
    .array(change, { minLength: 1, maxLength: 3 })
    .map((changes) =>
      changes.reduce(
        (bytes, [start, dropped, added]) =>
          Buffer.concat([
            bytes.subarray(0, start),
            Buffer.from(added),
            bytes.subarray(start + dropped),
          ]),
        Buffer.from(file),
      ),
    );
  const cut = fc.noBias(fc.nat(file.length - 1)).map((end) => Buffer.from(file.subarray(0, end)));
  return fc.oneof({ weight: 5, arbitrary: changed }, { weight: 1, arbitrary: cut });
}

type Holder = Record<string, unknown>;

function edited<Value>(value: Value, edit: (old: unknown, choice: number) => unknown) {
  const change = fc.noBias(fc.tuple(fc.constantFrom(...pathsIn(value)), fc.nat(9999)));
  return fc.array(change, { minLength: 1, maxLength: 3 }).map((changes) => {
    const copy = structuredClone(value);
    for (const [keys, choice] of changes) {
      const holder = keys
        .slice(0, -1)
        .reduce((outer, key) => outer?.[key] as Holder, copy as Holder);
      const key = keys.at(-1)!;
      if (holder instanceof Object && Object.hasOwn(holder, key))
        holder[key] = edit(holder[key], choice);
    }
    return copy;
  });
}

const pick = (choices: unknown[], choice: number) =>
  structuredClone(choices[choice % choices.length]);
const NUMBERS = [0, 1, -1, 8, 0.5, 2 ** 31, 2 ** 40, 2 ** 53, 1e300];
const TEXTS = ['', '.', '..', '__proto__', 'constructor', 'a\0b', 'x'.repeat(300), 'input.x'];

/** JSON with a few values missing, or replaced by ones at the edge of their own type or of another. */
export function damagedJson<Value>(json: Value) {
  const others = [undefined, null, true, [], {}, [[]], ...NUMBERS, ...TEXTS];
  return edited(json, (old, choice) => {
    const own = typeof old === 'number' ? NUMBERS : typeof old === 'string' ? TEXTS : others;
    return pick(choice < 7000 ? own : others, choice);
  });
}

/** A message that still encodes, with names swapped, lists changed and numbers at their edges. */
export function damagedMessage<Value>(message: Value) {
  const valueAt = (keys: string[]) =>
    keys.reduce((outer, key) => outer[key] as Holder, message as Holder);
  const own = pathsIn(message)
    .map(valueAt)
    .filter((value) => typeof value === 'string');
  const operators = [
    'If',
    'Loop',
    'Cast',
    'Constant',
    'Gather',
    'MatMulNBits',
    'Conv',
    'EPContext',
  ];
  return edited(message, (old, choice) => {
    if (typeof old === 'string')
      return pick(choice < 7000 ? own : [...TEXTS, ...operators], choice);
    if (typeof old === 'bigint') return pick([0n, 1n, -1n, 2n ** 31n, 2n ** 63n - 1n], choice);
    if (typeof old === 'number') return pick([0, 1, 7, 8, 10, 99], choice);
    if (Array.isArray(old))
      return pick([[], old.slice(1), old.toReversed(), [...old, ...old]], choice);
    return old;
  });
}
