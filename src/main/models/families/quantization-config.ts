// What config.json says of weights that their publisher has quantised already.
import { z } from 'zod';
import { StagecoachError } from '../../../shared/errors.ts';

export type PublishedFormat =
  /** The experts, in blocks of 32 four-bit floats that share an exponent. */
  | { readonly kind: 'mxfp4' }
  /** With a scale for each tensor, for each row, or for each `block` of rows and columns. */
  | { readonly kind: 'fp8'; readonly block?: readonly [rows: number, columns: number] };

const size = z.int().positive();
const block = z.tuple([size, size]).nullish();

/** compressed-tensors also describes whole numbers, sparse matrices and rotated ones. */
const compressedFloats = z.object({
  format: z.enum(['float-quantized', 'naive-quantized']),
  config_groups: z.record(
    z.string(),
    z.object({
      weights: z.object({
        type: z.literal('float'),
        num_bits: z.literal(8),
        symmetric: z.literal(true).nullish(),
        block_structure: block,
      }),
    }),
  ),
  sparsity_config: z.object({ format: z.literal('dense').nullish() }).nullish(),
  transform_config: z.strictObject({}).nullish(),
});

export function publishedFormatOf(config: Record<string, unknown>): PublishedFormat | undefined {
  const text = z.looseObject({}).safeParse(config.text_config).data;
  const given = config.quantization_config ?? text?.quantization_config;
  if (!given) return undefined;
  const method = z.object({ quant_method: z.string().max(64) }).safeParse(given).data?.quant_method;
  if (method === 'mxfp4') return { kind: 'mxfp4' };
  // NVIDIA's Model Optimizer, whose earlier versions name no method.
  if (z.object({ quant_algo: z.literal('FP8') }).safeParse(given).success) return { kind: 'fp8' };
  const plain = z.object({ weight_block_size: block }).safeParse(given).data;
  if (plain && (method === 'fp8' || method === 'fbgemm_fp8'))
    return { kind: 'fp8', block: plain.weight_block_size ?? undefined };
  const compressed = method === 'compressed-tensors' && compressedFloats.safeParse(given).data;
  if (compressed) {
    const groups = Object.values(compressed.config_groups);
    const blocks = groups.map(({ weights }) => weights.block_structure);
    return { kind: 'fp8', block: blocks.find(Boolean) ?? undefined };
  }
  const format = z.object({ format: z.string().max(64) }).safeParse(given).data?.format;
  const named = [method, format].flatMap((name) => (name ? JSON.stringify(name) : [])).join(', ');
  throw new StagecoachError(
    'weight_format_unsupported',
    `config.json has a "quantization_config"${named && ` (${named})`}: the weights are quantised for ` +
      'another engine. Of quantised safetensors, Stagecoach reads plain FP8 and MXFP4.',
    'Add a GGUF file of the model, or its original checkpoint, which Stagecoach quantises itself.',
  );
}
