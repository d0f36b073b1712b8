import { messageOf, StagecoachError } from '../../shared/errors.ts';
import { at } from '../../shared/lists.ts';
import { parseExactJson, tensorFromJson } from '../../shared/tensor-json.ts';
import { tensorOf, valuesOf } from '../../shared/tensor-values.ts';
import {
  elementCount,
  MAX_RANK,
  type Dtype,
  type Tensor,
  type TensorInfo,
} from '../../shared/tensor.ts';
import { formatValue } from './value-text.ts';

const MOST_TYPED_VALUES = 64;
const MOST_GENERATED_VALUES = 2 ** 24;

/** What the owner has entered for an input: its values as JSON, or a shape to generate them for. */
export interface Draft {
  readonly info: TensorInfo;
  readonly mode: 'values' | 'shape';
  readonly values: string;
  readonly shape: string;
}

function dtypeOf({ dtype }: TensorInfo): Dtype {
  return dtype ?? 'float32';
}

/** Integers are often indices, masks or lengths, for all of which 1 is valid. */
function exampleValue(dtype: Dtype, index: number): number {
  return dtype.startsWith('float') ? ((index % 10) + 1) / 10 : 1;
}

function nestedExample(dtype: Dtype, shape: readonly number[], position = 0): unknown {
  const [size, ...inner] = shape;
  if (size === undefined) return exampleValue(dtype, position);
  return Array.from({ length: size }, (_, index) =>
    nestedExample(dtype, inner, position * size + index),
  );
}

/** A size that the graph leaves free is the owner's to give: any that we chose would be a guess. */
export function draftFor(info: TensorInfo): Draft {
  const sizes = info.shape ?? [null];
  const fixed = sizes.filter((size): size is number => typeof size === 'number' && size >= 0);
  const count = elementCount(fixed);
  const isTyped = count > 0 && count <= MOST_TYPED_VALUES;
  const hasExample = isTyped && !info.optional && fixed.length === sizes.length;
  const example = hasExample ? nestedExample(dtypeOf(info), fixed) : undefined;
  return {
    info,
    mode: isTyped || info.optional ? 'values' : 'shape',
    values: example === undefined ? '' : JSON.stringify(example).replaceAll(',', ', '),
    shape: sizes.map((size) => (typeof size === 'number' && size >= 0 ? size : '?')).join(', '),
  };
}

function generate({ info, shape: text }: Draft): Tensor {
  const sizes = text.split(/[\s,x×[\]]+/).filter((size) => size !== '');
  const bad = sizes.find((size) => !/^\d+$/.test(size));
  if (bad === '?') throw new Error('the graph leaves the sizes marked "?" to you');
  if (bad !== undefined) throw new Error(`"${bad}" is not a size`);
  const shape = sizes.map(Number);
  const length = elementCount(shape);
  if (length > MOST_GENERATED_VALUES) {
    throw new Error(`it has ${length} values, and at most ${MOST_GENERATED_VALUES} are generated`);
  }
  const dtype = dtypeOf(info);
  const values = Float64Array.from({ length }, (_, index) => exampleValue(dtype, index));
  return tensorOf(info.name, dtype, shape, values);
}

/** Says so if the input's type can't hold a value as it was typed. */
export function roundingOf({ info, mode, values }: Draft): string | undefined {
  const dtype = dtypeOf(info);
  if (mode === 'shape' || !dtype.startsWith('float')) return undefined;
  let typed: unknown[];
  try {
    typed = [parseExactJson(values)].flat(MAX_RANK);
  } catch {
    return undefined;
  }
  const numbers = typed.filter((value) => typeof value === 'number' || typeof value === 'bigint');
  const stored = valuesOf(tensorOf('', dtype, [numbers.length], numbers));
  for (const [index, value] of numbers.entries()) {
    const held = at<number | bigint>(stored, index);
    const [given, taken] = [formatValue('float64', value), formatValue(dtype, held)];
    // 0.1 is no float32 either, but it comes back as 0.1.
    const isKept = given === taken || given === formatValue('float64', held);
    // A value that is too large is refused by the run itself.
    if (!isKept && Number.isFinite(held))
      return `${dtype} can’t hold ${given}, so the graph gets ${taken}.`;
  }
  return undefined;
}

/** The tensors that the drafts describe. An optional input that is left blank keeps its default. */
export function tensorsOf(drafts: readonly Draft[]): Tensor[] {
  return drafts.flatMap((draft) => {
    const { info, mode, values } = draft;
    try {
      if (mode === 'shape') return generate(draft);
      if (info.optional && values.trim() === '') return [];
      if (values.trim() === '') throw new Error('it has no values yet');
      return tensorFromJson(info.name, parseExactJson(values), dtypeOf(info));
    } catch (error) {
      throw new StagecoachError(
        'invalid_request',
        `The input "${info.name}" can't be read: ${messageOf(error)}.`,
        mode === 'shape'
          ? 'Give sizes such as 1, 3, 224, 224.'
          : 'Give a number or nested lists, such as [[1, 2], [3, 4]].',
      );
    }
  });
}
