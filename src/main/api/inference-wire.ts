import { z } from 'zod';
import { messageOf, parseOrThrow, StagecoachError } from '../../shared/errors.ts';
import { JSON_LIMITS } from '../../shared/json-limits.ts';
import { tensorFromJson } from '../../shared/tensor-json.ts';
import { valuesOf } from '../../shared/tensor-values.ts';
import {
  byteCount,
  dtypeSchema,
  findTensor,
  MAX_RANK,
  type Dtype,
  type Tensor,
} from '../../shared/tensor.ts';
import { checkJson } from './bodies.ts';

const REMEDY = 'See docs/api.md.';
const MAX_TENSORS = 4096;

/** FP32 for float32, UINT8 for uint8, and so on. */
export function datatypeOf(dtype: Dtype): string {
  return dtype.replace('float', 'fp').toUpperCase();
}

export const inferRequestSchema = z.object({
  id: z.string().optional(),
  parameters: z.object({ binary_data_output: z.boolean().optional() }).optional(),
  inputs: z
    .array(
      z.object({
        name: z.string().min(1),
        shape: z.array(z.int().nonnegative()).max(MAX_RANK),
        datatype: z.enum(dtypeSchema.options.map(datatypeOf)),
        parameters: z.object({ binary_data_size: z.int().nonnegative().optional() }).optional(),
        data: z.unknown().optional(),
      }),
    )
    .max(MAX_TENSORS),
  outputs: z
    .array(
      z.object({
        name: z.string(),
        parameters: z.strictObject({ binary_data: z.boolean().optional() }).optional(),
      }),
    )
    .max(MAX_TENSORS)
    .refine(
      (outputs) => new Set(outputs.map(({ name }) => name)).size === outputs.length,
      'an output is named twice',
    )
    .optional(),
});
type InferRequest = z.infer<typeof inferRequestSchema>;

function invalid(message: string): StagecoachError {
  return new StagecoachError('invalid_request', message, REMEDY);
}

/** Reads a request: JSON of `headerBytes`, then the bytes of each input that has a binary size. */
export function decodeInferRequest(
  body: Buffer,
  headerBytes = body.length,
): { request: InferRequest; inputs: Tensor[] } {
  const header = body.subarray(0, headerBytes);
  checkJson(header, JSON_LIMITS.tensors);
  let json: unknown;
  try {
    json = JSON.parse(header.toString());
  } catch (error) {
    throw invalid(`The request's first ${headerBytes} bytes are not JSON: ${messageOf(error)}.`);
  }
  const request = parseOrThrow(inferRequestSchema, json, {
    code: 'invalid_request',
    subject: 'The request',
    remedy: REMEDY,
  });
  let offset = headerBytes;
  const inputs = request.inputs.map(({ name, shape, datatype, parameters, data }): Tensor => {
    const dtype = dtypeSchema.parse(datatype.toLowerCase().replace('fp', 'float'));
    const size = parameters?.binary_data_size;
    try {
      if (size === undefined)
        return tensorFromJson(name, { shape, data: [data ?? []].flat() }, dtype);
    } catch (error) {
      throw invalid(`The data of "${name}" can't be read: ${messageOf(error)}.`);
    }
    if (size !== byteCount(dtype, shape))
      throw invalid(`"${name}" has ${size} bytes; its shape needs ${byteCount(dtype, shape)}.`);
    offset += size;
    return { name, dtype, shape, data: body.subarray(offset - size, offset) };
  });
  if (offset !== body.length)
    throw invalid(`The request describes ${offset} bytes, and has ${body.length}.`);
  return { request, inputs };
}

/** By hand, because JSON.stringify refuses the 64-bit integers that JSON itself can hold. */
function dataAsJson(tensor: Tensor): string {
  const text = (value: number | bigint): string => {
    if (tensor.dtype === 'bool') return String(value !== 0);
    return typeof value === 'bigint' || Number.isFinite(value) ? String(value) : 'null';
  };
  return `[${Array.from<number | bigint, string>(valuesOf(tensor), text).join()}]`;
}

/** The reply's JSON, and the bytes that follow it. */
export function encodeInferReply(
  model: string,
  request: InferRequest,
  all: readonly Tensor[],
): { header: Buffer; binary: Uint8Array[] } {
  const binary: Uint8Array[] = [];
  const wanted = request.outputs?.length
    ? request.outputs
    : all.map(({ name }) => ({ name, parameters: undefined }));
  const outputs = wanted.map(({ name, parameters }) => {
    const tensor = findTensor(all, name);
    const fields = { name, datatype: datatypeOf(tensor.dtype), shape: tensor.shape };
    if (!(parameters?.binary_data ?? request.parameters?.binary_data_output))
      return withField(fields, 'data', dataAsJson(tensor));
    binary.push(tensor.data);
    return JSON.stringify({ ...fields, parameters: { binary_data_size: tensor.data.length } });
  });
  const fields = { model_name: model, model_version: '1', id: request.id };
  return { header: Buffer.from(withField(fields, 'outputs', `[${outputs.join()}]`)), binary };
}

function withField(fields: object, key: string, json: string): string {
  return `${JSON.stringify(fields).slice(0, -1)},"${key}":${json}}`;
}
