import { z } from 'zod';
import { tensorOf, valuesOf } from './tensor-values.ts';
import {
  dtypeOfNumpy,
  dtypeSchema,
  elementCount,
  MAX_RANK,
  type Dtype,
  type Tensor,
} from './tensor.ts';

const describedSchema = z.object({
  dtype: z.string().optional(),
  shape: z.array(z.int().nonnegative()).max(MAX_RANK).optional(),
  data: z.union([z.array(z.unknown()), z.number(), z.bigint(), z.boolean()]),
});

/** A string, which is passed over, or a number or word. */
const TOKENS = /"[^"\\]*(?:\\.[^"\\]*)*"?|[\w.+-]+/gs;

/** Parses JSON with NaN and Infinity, as Python writes it. Integers beyond 2^53 become bigints. */
export function parseExactJson(text: string): unknown {
  const isSpecial = (token: string): boolean => /^(NaN|-?Infinity|-?[1-9]\d{15,})$/.test(token);
  const quoted = text.replace(TOKENS, (token) => (isSpecial(token) ? `"${token}"` : token));
  return JSON.parse(quoted, (_key, value: unknown) => {
    if (typeof value !== 'string' || !isSpecial(value)) return value;
    return /\d/.test(value) ? BigInt(value) : Number(value);
  });
}

/** Whether a JSON value is one tensor, rather than an object of named ones. */
export function isJsonTensor(value: unknown): boolean {
  if (!(value instanceof Object) || Array.isArray(value)) return true;
  return 'data' in value && ('shape' in value || 'dtype' in value);
}

/**
 * Reads nested arrays, a number, or `{"dtype", "shape", "data"}`. JSON has no element types, so
 * `expected` is the type unless the value names one. Throws a plain Error with the reason.
 */
export function tensorFromJson(name: string, value: unknown, expected: Dtype): Tensor {
  const described = describedSchema.safeParse(value).data;
  const stated = described?.dtype ?? expected;
  const dtype = dtypeSchema.safeParse(stated).data ?? dtypeOfNumpy(stated)?.dtype;
  if (!dtype) throw new Error(`"${stated}" is no known dtype`);
  const nested = flatten(described ? described.data : value);
  const shape = described?.shape ?? nested.shape;
  if (elementCount(shape) !== nested.values.length) {
    throw new Error(`the shape [${shape.join(', ')}] does not hold ${nested.values.length} values`);
  }
  const refuseIf = (isBad: (item: number | bigint, index: number) => boolean): void => {
    const bad = nested.values.find(isBad);
    if (bad !== undefined) throw new Error(`${bad} is not a value of ${dtype}`);
  };
  const isFloat = dtype.startsWith('float');
  if (!isFloat)
    refuseIf(
      (item) =>
        (typeof item === 'number' && !Number.isSafeInteger(item)) || (dtype === 'bool' && item > 1),
    );
  const tensor = tensorOf(name, dtype, shape, nested.values);
  // Once it is stored, a float that is too large has become infinite, and an integer has wrapped.
  const stored = valuesOf(tensor);
  if (isFloat)
    refuseIf((item, index) => !Number.isFinite(stored[index]) && Number.isFinite(Number(item)));
  else refuseIf((item, index) => (dtype.endsWith('int64') ? BigInt(item) : item) !== stored[index]);
  return tensor;
}

function flatten(root: unknown): { shape: number[]; values: (number | bigint)[] } {
  const shape: number[] = [];
  for (let level = root; Array.isArray(level); level = level[0]) {
    if (shape.push(level.length) > MAX_RANK)
      throw new Error(`it nests more than ${MAX_RANK} arrays`);
  }
  const values: (number | bigint)[] = [];
  const visit = (item: unknown, axis: number): void => {
    if (axis < shape.length) {
      if (!Array.isArray(item) || item.length !== shape[axis])
        throw new Error('its rows differ in length');
      for (const inner of item) visit(inner, axis + 1);
    } else if (typeof item === 'bigint') {
      values.push(item);
    } else if (typeof item === 'number' || typeof item === 'boolean') {
      values.push(Number(item));
    } else {
      const text = JSON.stringify(item, (_key, inner: unknown) =>
        typeof inner === 'bigint' ? Number(inner) : inner,
      );
      throw new Error(`${text.slice(0, 40)} is not a number`);
    }
  };
  visit(root, 0);
  return { shape, values };
}
