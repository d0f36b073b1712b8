// A stored model, as an adapter's import sees it: where each of transformers' matrices has gone.
import type { ModelProto } from 'onnx-buf';
import { isKv } from '../../../../shared/decoder/state.ts';
import { StagecoachError } from '../../../../shared/errors.ts';
import { unpack } from '../../../../shared/packing.ts';
import { isDamage, type Blobs } from '../../blobs.ts';
import { readBlock } from '../../compose.ts';
import { QUERY_KEY_VALUE, type Family } from '../../families/family.ts';
import * as registry from '../../families/registry.ts';
import { isDecoder, parseManifest, type Block, type LanguageManifest } from '../../manifest.ts';
import { integerAttribute } from '../../nodes.ts';
import { graphOf } from '../../ports.ts';
import { productsIn, type Product } from '../../products.ts';
import type { StoredModel } from '../job.ts';
import {
  ggufRulesOf,
  recordSchema,
  type GgufRules,
  type MatrixRecord,
  type RecordedMatrix,
  type Sizes,
} from './matrix-record.ts';

/** A record's lists of orders have a value for each row. */
const MAX_RECORD_VALUES = 2 ** 22;

export interface BaseMatrix extends RecordedMatrix {
  readonly columns: number;
  /** The index of its block. */
  readonly block: number;
}

export interface Base extends StoredModel {
  readonly manifest: LanguageManifest;
  /** By transformers' names, without the prefix. */
  readonly matrices: ReadonlyMap<string, BaseMatrix>;
  readonly record: MatrixRecord | undefined;
  /** How a GGUF file of this architecture names and orders them. Undefined if it is for another family. */
  readonly ggufRules: (architecture: string) => GgufRules | undefined;
}

export async function readBase(store: Blobs, stored: StoredModel): Promise<Base> {
  try {
    return await read(store, stored);
  } catch (error) {
    if (!isDamage(error)) throw error;
    const message = `Some files of "${stored.name}" are damaged, or not on this PC.`;
    const remedy = 'Name it with --base, which fetches them from a member, or add it again.';
    throw new StagecoachError('file_damaged', message, remedy, 'base');
  }
}

async function read(store: Blobs, stored: StoredModel): Promise<Base> {
  const { id, name } = stored;
  const refuse = (why: string, remedy: string): StagecoachError =>
    new StagecoachError('wrong_model_kind', `"${name}" can't be a base: ${why}.`, remedy, 'base');
  const manifest = parseManifest(id, await store.read(id));
  if (!isDecoder(manifest)) {
    const what = manifest.kind === 'adapter' ? 'an adapter itself' : 'no language model';
    throw refuse(`it is ${what}`, 'Name the language model that the adapter was trained on.');
  }
  const record =
    manifest.matrices &&
    recordSchema.parse(unpack(await store.read(manifest.matrices.hash), MAX_RECORD_VALUES));
  const matrices = new Map<string, BaseMatrix>();
  let sizes: Sizes | undefined;
  // The head is left out: a stage computes it only for some of a step's tokens.
  for (const [index, block] of manifest.blocks.slice(0, -1).entries()) {
    const model = await readBlock(store, block);
    const products = productsIn(model);
    sizes ??= sizesOf(model, block, manifest);
    if (!record && [...products.values()].some(({ isInt4 }) => isInt4)) {
      throw refuse(
        'it was quantised to int4 by an earlier Stagecoach, which did not keep the factors that it balanced the weights by',
        `Add it again from its source, with --quantize int4 --name ${JSON.stringify(name)}, and then add the adapter.`,
      );
    }
    for (const matrix of record?.matrices ?? matricesOf(products, block)) {
      const columns = products.get(matrix.stack)?.columns;
      if (columns) matrices.set(matrix.name, { ...matrix, columns, block: index });
    }
  }
  if (matrices.size === 0) {
    throw refuse(
      "it was added as an ONNX export, whose matrices don't have the names that an adapter knows",
      "Add the model's safetensors checkpoint or its GGUF file, and name that one.",
    );
  }
  const ggufRules: Base['ggufRules'] = (architecture) => {
    if (record)
      return record.gguf.architectures.includes(architecture) ? record.gguf.rules : undefined;
    const families: Family[] = Object.values(registry);
    const family = families.find(({ gguf }) => gguf?.architectures.includes(architecture));
    return family && sizes && ggufRulesOf(family, sizes);
  };
  return { ...stored, manifest, matrices, record, ggufRules };
}

/** Without a record, the one stack that a block may have is that of query, key and value. */
function matricesOf(products: ReadonlyMap<string, Product>, { state }: Block): RecordedMatrix[] {
  const [query, key, value] = QUERY_KEY_VALUE;
  const keys = state.find(isKv);
  return [...products].flatMap(([stack, { rows }]) => {
    const isStack = stack.includes(query) && !products.has(stack.replace(query, key));
    if (!isStack || !keys) return { name: stack, rows, stack, first: 0 };
    const keyRows = keys.heads * keys.size;
    const queryRows = rows - 2 * keyRows;
    return [
      { name: stack, rows: queryRows, stack, first: 0 },
      { name: stack.replace(query, key), rows: keyRows, stack, first: queryRows },
      { name: stack.replace(query, value), rows: keyRows, stack, first: queryRows + keyRows },
    ];
  });
}

function sizesOf(
  model: ModelProto,
  { state }: Block,
  manifest: LanguageManifest,
): Sizes | undefined {
  const attention = graphOf(model).node.find(({ opType }) => opType === 'GroupQueryAttention');
  const keys = state.find(isKv);
  if (!attention || !keys) return undefined;
  return {
    hidden_size: manifest.hidden_size,
    num_attention_heads: integerAttribute(attention, 'num_heads'),
    num_key_value_heads: keys.heads,
    head_dim: keys.size,
  };
}
