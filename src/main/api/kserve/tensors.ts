// The bodies of an inference request and its reply: tensors as JSON, or as bytes after the JSON.
import { z } from 'zod';
import { messageOf } from '../../../shared/errors.ts';
import { JSON_LIMITS } from '../../../shared/json-limits.ts';
import { sum } from '../../../shared/lists.ts';
import { tensorFromJson } from '../../../shared/tensor-json.ts';
import { valuesOf } from '../../../shared/tensor-values.ts';
import {
  byteCount,
  dtypeSchema,
  elementCount,
  findTensor,
  MAX_RANK,
  type Dtype,
  type Tensor,
} from '../../../shared/tensor.ts';
import { refuseUnserved, unserved, type Unserved } from '../../tasks/text/unserved.ts';
import { checkJson, invalid, parseRequest } from '../bodies.ts';

const USE_BINARY = 'Ask for binary tensors, with "parameters": {"binary_data_output": true}.';
const MAX_TENSORS = 4096;
/** A reply is written in pieces of this many values, each of which takes a few milliseconds. */
const PIECE_VALUES = 2 ** 15;

/** These ask for Triton's sequences, in which a model keeps state between requests. */
const UNSERVED: Unserved = {
  'parameters.sequence_id': [0],
  'parameters.sequence_start': [false],
  'parameters.sequence_end': [false],
};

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
        parameters: z
          .looseObject({ binary_data_size: z.int().nonnegative().optional() })
          .optional(),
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

/** A request, with its inputs read into tensors. */
export interface Decoded {
  readonly request: Omit<z.infer<typeof inferRequestSchema>, 'inputs'>;
  readonly inputs: Tensor[];
}

/** Not `[data].flat()`, which copies millions of values about as slowly as they are parsed. */
function listOf(data: unknown): unknown[] {
  return Array.isArray(data) ? data : [data];
}

/** Reads a request: JSON of `headerBytes`, then the bytes of each input that has a binary size. */
export function decodeInferRequest(body: Buffer, headerBytes = body.length): Decoded {
  const header = body.subarray(0, headerBytes);
  checkJson(header, JSON_LIMITS.tensors);
  let json: unknown;
  try {
    json = JSON.parse(header.toString());
  } catch (error) {
    throw invalid(`The request's first ${headerBytes} bytes are not JSON: ${messageOf(error)}.`);
  }
  const { inputs: given, ...request } = parseRequest(inferRequestSchema, json);
  refuseUnserved(json, UNSERVED);
  let offset = headerBytes;
  const inputs = given.map(({ name, shape, datatype, parameters, data }): Tensor => {
    const dtype = dtypeSchema.parse(datatype.toLowerCase().replace('fp', 'float'));
    if (parameters?.shared_memory_region) throw unserved('shared_memory_region');
    const size = parameters?.binary_data_size;
    try {
      if (size === undefined)
        return tensorFromJson(name, { shape, data: listOf(data ?? []) }, dtype);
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

/** Written by hand, because JSON.stringify refuses 64-bit integers, although JSON can hold them. */
function* dataAsJson({ name, dtype, data }: Tensor): Generator<string> {
  const step = byteCount(dtype, [PIECE_VALUES]);
  const spell = (value: number | bigint): unknown =>
    dtype === 'bool' ? value !== 0 : Object.is(value, -0) ? '-0.0' : value;
  for (let start = 0; start < data.length; start += step) {
    const values = valuesOf({ dtype, data: data.subarray(start, start + step) });
    const text = Array.from<number | bigint, unknown>(values, spell).join();
    if (/NaN|Infinity/.test(text)) {
      const message = `The output "${name}" holds a NaN or an infinity, which JSON does not have.`;
      throw invalid(message, USE_BINARY);
    }
    yield start === 0 ? text : `,${text}`;
  }
}

/** The reply's JSON, in pieces that are made as they are asked for, and the bytes that follow it. */
export function encodeInferReply(
  model: string,
  request: Decoded['request'],
  all: readonly Tensor[],
): { header: Iterable<string>; binary: Uint8Array[] } {
  const wanted = request.outputs?.length
    ? request.outputs
    : all.map(({ name }) => ({ name, parameters: undefined }));
  const outputs = wanted.map(({ name, parameters }) => ({
    tensor: findTensor(all, name),
    isBinary: parameters?.binary_data ?? request.parameters?.binary_data_output,
  }));
  const count = sum(
    outputs.map(({ tensor, isBinary }) => (isBinary ? 0 : elementCount(tensor.shape))),
  );
  const { values: most } = JSON_LIMITS.tensors;
  if (count > most)
    throw invalid(`The outputs have ${count} values; a reply in JSON takes ${most}.`, USE_BINARY);

  const opened = (fields: object, key: string): string =>
    `${JSON.stringify(fields).slice(0, -1)},"${key}":[`;
  function* header(): Generator<string> {
    yield opened({ model_name: model, model_version: '1', id: request.id }, 'outputs');
    for (const [index, { tensor, isBinary }] of outputs.entries()) {
      const fields = { name: tensor.name, datatype: datatypeOf(tensor.dtype), shape: tensor.shape };
      if (index > 0) yield ',';
      if (isBinary) {
        yield JSON.stringify({ ...fields, parameters: { binary_data_size: tensor.data.length } });
        continue;
      }
      yield opened(fields, 'data');
      yield* dataAsJson(tensor);
      yield ']}';
    }
    yield ']}';
  }
  const binary = outputs.flatMap(({ tensor, isBinary }) => (isBinary ? [tensor.data] : []));
  return { header: header(), binary };
}
