import { checkJson } from '../../src/main/api/bodies.ts';
import { decodeInferRequest } from '../../src/main/api/kserve/tensors.ts';
import { packZstd, unpackZstd } from '../../src/main/api/meshnet/compression.ts';
import { advertSchema } from '../../src/main/network/adverts/advert.ts';
import { FORWARD, MEMBERS } from '../../src/main/network/methods.ts';
import { StopFilter } from '../../src/main/tasks/text/detokenizer.ts';
import { parseGenerationRequest } from '../../src/main/tasks/text/request.ts';
import { JSON_LIMITS } from '../../src/shared/json-limits.ts';
import { pack, unpack } from '../../src/shared/packing.ts';
import { FrameDecoder } from '../../src/shared/protocol/frame-stream.ts';
import { encodeFrame, MAX_TENSOR_BYTES } from '../../src/shared/protocol/frame.ts';
import { seededTensor } from '../../src/shared/seeded.ts';
import { GIB, KIB } from '../../src/shared/sizes.ts';
import { ignore } from '../../src/shared/waiting.ts';
import { advertOf } from '../made-up-hosts.ts';
import { listOf, type Case } from './case.ts';

const SOCKET_CHUNK_BYTES = 64 * KIB;

function frames(version: 1 | 2, count: number, tokens: number): () => unknown {
  const tensors = listOf(count, (index) => ({
    name: `${index}/hidden`,
    dtype: 'float32' as const,
    shape: [1, tokens, 2048],
    data: new Uint8Array(4 * tokens * 2048),
  }));
  const steps = listOf(count, (index) => ({ sequence: `s${index}`, position: 9, length: tokens }));
  const bytes = Buffer.concat(encodeFrame({ version, op: 'run', body: { steps }, tensors }));
  return () => {
    const decoder = new FrameDecoder(MAX_TENSOR_BYTES, ignore);
    for (let offset = 0; offset < bytes.length; offset += SOCKET_CHUNK_BYTES)
      decoder.push(bytes.subarray(offset, offset + SOCKET_CHUNK_BYTES));
    return decoder;
  };
}

function generation(body: object): () => unknown {
  const bytes = Buffer.from(JSON.stringify(body));
  return () => {
    checkJson(bytes, JSON_LIMITS.message);
    return parseGenerationRequest(JSON.parse(bytes.toString()));
  };
}

export const MESSAGE_CASES: Record<string, Case> = {
  'A version 1 frame of 128 tokens': (scale) => frames(1, 1, 128 * scale),
  'A version 2 frame of 4 steps': (scale) => frames(2, 4 * scale, 1),
  'A list of 100 members': (scale) => {
    const members = listOf(100 * scale, (index) => ({
      id: String(index).padStart(64, '0'),
      name: `PC ${index}`,
    }));
    const bytes = Buffer.from(pack({ epoch: 0, members }));
    return () => MEMBERS.reply.parse(unpack(bytes));
  },
  'Activations of 4 steps': (scale) => {
    const tensor = { name: 'x', dtype: 'uint8', shape: [8 * KIB], data: Buffer.alloc(8 * KIB) };
    const address = { requester: '0'.repeat(64), lease: 'l', number: 1 };
    const bytes = Buffer.from(pack({ ...address, tensors: listOf(4 * scale, () => tensor) }));
    return () => FORWARD.request.parse(unpack(bytes));
  },
  'A chat of 40 messages': (scale) =>
    generation({
      messages: listOf(40 * scale, () => ({ role: 'user', content: 'A few words. '.repeat(30) })),
    }),
  'A prompt of 4,096 ids': (scale) => generation({ input_ids: listOf(4096 * scale, Number) }),
  'A 224 by 224 picture as JSON': (scale) => {
    const data = listOf(scale * 3 * 224 * 224, (index) => (index % 1000) / 1000);
    const input = { name: 'x', datatype: 'FP32', shape: [scale, 3, 224, 224], data };
    const bytes = Buffer.from(JSON.stringify({ inputs: [input] }));
    return () => decodeInferRequest(bytes);
  },
  'A binary body of 4 tensors': (scale) => {
    const input = { datatype: 'UINT8', shape: [KIB], parameters: { binary_data_size: KIB } };
    const inputs = listOf(4 * scale, (index) => ({ ...input, name: `x${index}` }));
    const header = Buffer.from(JSON.stringify({ inputs }));
    const bytes = Buffer.concat([header, Buffer.alloc(inputs.length * KIB)]);
    return () => decodeInferRequest(bytes, header.length);
  },
  'Hidden states of 32 tokens in zstd': async (scale) => {
    const { data } = seededTensor('x', 'float16', [1, 32 * scale, 2048], -1, 1);
    const bytes = Buffer.from(await packZstd(data));
    return () => unpackZstd(bytes, data.length);
  },
  '12 adverts': (scale) => {
    const adverts = listOf(12 * scale, () => Buffer.from(pack(advertOf(GIB, 20e9))));
    return () => adverts.map((bytes) => advertSchema.parse(unpack(bytes)));
  },
  '500 tokens past 4 stop strings': (scale) => () => {
    const filter = new StopFilter(['\n\n', 'words end', '</answer>', 'User:']);
    return listOf(500 * scale, () => filter.push(' words'));
  },
};
