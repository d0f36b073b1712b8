import { zipSync } from 'fflate';
import { checkJson } from '../../src/main/api/bodies.ts';
import { packZstd, unpackZstd } from '../../src/main/api/meshnet/compression.ts';
import { decodeModel } from '../../src/main/models/serialization.ts';
import { readGgufHeader } from '../../src/main/models/sources/gguf/header.ts';
import { FolderFiles } from '../../src/main/models/sources/model-files.ts';
import { readTensorFile } from '../../src/main/models/tensor-files.ts';
import { messageOf } from '../../src/shared/errors.ts';
import { JSON_LIMITS } from '../../src/shared/json-limits.ts';
import { unpack } from '../../src/shared/packing.ts';
import { MIB } from '../../src/shared/sizes.ts';
import { ignore } from '../../src/shared/waiting.ts';
import type { Fact } from '../figures.ts';
import { ggufBytes } from '../gguf-bytes.ts';
import { listOf, type Parse } from './case.ts';
import { written } from './files.ts';

function emptyObjects(bytes: number): Buffer {
  return Buffer.concat([Buffer.from('['), Buffer.alloc(bytes, '{},')]);
}

/** Inputs that would take far more memory than their size, were they read. */
const CASES: Record<string, (folder: string) => Parse | Promise<Parse>> = {
  'A body of 8 MiB of empty objects': () => {
    const bytes = emptyObjects(8 * MIB);
    return () => checkJson(bytes, JSON_LIMITS.message);
  },
  'The same of 256 MiB, under /v2': () => {
    const bytes = emptyObjects(256 * MIB);
    return () => checkJson(bytes, JSON_LIMITS.tensors);
  },
  'MessagePack of 15 Mi empty maps': () => {
    const bytes = Buffer.alloc(5 + 15 * MIB, 0x80);
    bytes.writeUInt32BE(15 * MIB, bytes.writeUInt8(0xdd));
    return () => unpack(bytes, JSON_LIMITS.message.values);
  },
  'Zstd that holds 64 MiB where 1 is due': async () => {
    const bytes = Buffer.from(await packZstd(new Uint8Array(64 * MIB)));
    return () => unpackZstd(bytes, MIB);
  },
  'An ONNX graph of 32 Mi empty nodes': () => {
    // The model's field `graph`, with a length of 64 MiB.
    const head = Buffer.of(0x3a, 0x80, 0x80, 0x80, 0x20);
    const bytes = Buffer.concat([head, Buffer.alloc(64 * MIB, Buffer.of(0x0a, 0))]);
    return () => decodeModel(bytes);
  },
  'A GGUF header that claims 4 Gi tokens': (folder) => {
    const bytes = Buffer.concat([ggufBytes({ tokens: [] }), Buffer.alloc(64 * MIB)]);
    // The key is followed by the types of the list and of its items, and then by the count.
    bytes.writeBigUInt64LE(2n ** 32n, bytes.indexOf('tokens') + 'tokens'.length + 8);
    written(folder, 'lying.gguf', bytes);
    return () => readGgufHeader(new FolderFiles(folder), 'lying.gguf');
  },
  'A .npz of 60,000 entries': (folder) => {
    const entries = listOf(60_000, (index) => [`${index}.npy`, new Uint8Array()] as const);
    const file = written(folder, 'many.npz', zipSync(Object.fromEntries(entries), { level: 0 }));
    return () => readTensorFile(file, {});
  },
};

/** How long it takes to refuse what is past a limit. */
export async function timeRefusals(folder: string): Promise<Fact[]> {
  const facts: Fact[] = [];
  for (const [name, make] of Object.entries(CASES)) {
    const parse = await make(folder);
    const startMs = performance.now();
    const refusal = await Promise.resolve()
      .then(parse)
      .then(ignore, (error: unknown) => messageOf(error));
    if (!refusal) throw new Error(`${name} was not refused`);
    facts.push({ name: `${name} is refused, ms`, value: performance.now() - startMs });
    console.error(`${name}: ${refusal}`);
  }
  return facts;
}
