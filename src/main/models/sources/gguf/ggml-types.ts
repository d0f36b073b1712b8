// ggml's tensor types, also those that Stagecoach doesn't read, so that a message can name them.
import { SOURCE_TYPES, type SourceType } from '../../weights/source-tensor.ts';

/** By their numbers in a file. */
const NAMES: Record<number, string> = {
  ...{ 0: 'F32', 1: 'F16', 2: 'Q4_0', 3: 'Q4_1', 6: 'Q5_0', 7: 'Q5_1', 8: 'Q8_0', 9: 'Q8_1' },
  ...{ 10: 'Q2_K', 11: 'Q3_K', 12: 'Q4_K', 13: 'Q5_K', 14: 'Q6_K', 15: 'Q8_K', 16: 'IQ2_XXS' },
  ...{ 17: 'IQ2_XS', 18: 'IQ3_XXS', 19: 'IQ1_S', 20: 'IQ4_NL', 21: 'IQ3_S', 22: 'IQ2_S' },
  ...{ 23: 'IQ4_XS', 24: 'I8', 25: 'I16', 26: 'I32', 27: 'I64', 28: 'F64', 29: 'IQ1_M' },
  ...{ 30: 'BF16', 34: 'TQ1_0', 35: 'TQ2_0', 39: 'MXFP4', 40: 'NVFP4', 41: 'Q1_0' },
};

export const isReadable = (type: string): type is SourceType => Object.hasOwn(SOURCE_TYPES, type);

/** A type's name, and the weights and bytes of its blocks. One that we don't read counts as empty. */
export function ggmlTypeOf(code: number): { name: string; weights: number; bytes: number } {
  const name = NAMES[code] ?? `type ${code}`;
  return { name, ...(isReadable(name) ? SOURCE_TYPES[name] : { weights: 1, bytes: 0 }) };
}
