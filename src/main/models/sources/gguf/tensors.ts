// From a GGUF file's tensors to those of its family's graph, with the converter's changes undone.
import { isDeepStrictEqual } from 'node:util';
import { StagecoachError } from '../../../../shared/errors.ts';
import { at, sum } from '../../../../shared/lists.ts';
import { bytesOf, elementCount } from '../../../../shared/tensor.ts';
import { readBytes } from '../../blobs.ts';
import { rowRange, USUAL_TENSORS, type TensorRule, type TensorRules } from '../../families/gguf.ts';
import type { Graph } from '../../layers/graph.ts';
import { convertRows } from '../../weights/native.ts';
import {
  MAX_ROW_WIDTH,
  rowBytesOf,
  rowWidthOf,
  tensorInFile,
  type Rows,
  type SourceTensor,
  type SourceType,
} from '../../weights/source-tensor.ts';
import type { GgufTensor } from './header.ts';
import { OTHER_FILE } from './metadata.ts';

const PIECE_BYTES = 2 ** 18;
const IN_LAYER = /^blk\.(\d+)\.(.+)$/;
/** The converter can join these, with the rows of one after those of another. */
const JOINED = new Map([
  ['attn_qkv', ['attn_q', 'attn_k', 'attn_v']],
  ['ffn_gate_up_exps', ['ffn_gate_exps', 'ffn_up_exps']],
]);
/** Ollama keeps these in the model's own file. */
const UNNEEDED = {
  'its vision tower': /^(v|mm|model\.vision_tower)\./,
  'its audio encoder': /^a\./,
  'its multi-token prediction head': /^mtp\./,
};

/** One of the graph's tensors, and where a file has it. */
export interface PlacedTensor extends Pick<TensorRule, 'name' | 'values'> {
  readonly shape: readonly number[];
  readonly stored: GgufTensor;
  /** The rows that it takes of each of the stored matrices, if not all of them in their order. */
  readonly rows?: { readonly taken: readonly number[]; readonly ofMatrix: number };
}

/** What the owner is told of a tensor that text doesn't need. `blockCount` is the file's own. */
export function unneededPart(name: string, layerCount: number, blockCount: number): string[] {
  const layer = Number(IN_LAYER.exec(name)?.[1]);
  const own = layer >= layerCount && layer < blockCount ? `mtp.${name}` : name;
  return Object.entries(UNNEEDED).flatMap(([part, names]) => (names.test(own) ? [part] : []));
}

/** The rules for a tensor of a file, with the graph's whole names. Undefined if there are none. */
export function rulesFor(own: TensorRules, stored: string): TensorRule[] | undefined {
  const rules = new Map(Object.entries<TensorRules[string]>({ ...USUAL_TENSORS, ...own }));
  const [, layer, name = stored] = IN_LAYER.exec(stored) ?? [];
  const stem = rules.has(name) ? name : name.replace(/\.(weight|bias)$/, '');
  const scope = layer === undefined ? '' : `layers.${layer}.`;
  const found = rules.get(stem);
  if (found === undefined) return undefined;
  return [typeof found === 'string' ? { name: found } : found]
    .flat()
    .map((rule) => ({ ...rule, name: scope + rule.name + name.slice(stem.length) }));
}

/** What a file would call one of the graph's tensors. */
export function storedNameOf(own: TensorRules, name: string): string {
  const scope = /^layers\.\d+\./.exec(name)?.[0].replace('layers', 'blk') ?? '';
  const stored = [...Object.keys(own), ...Object.keys(USUAL_TENSORS)]
    .flatMap((stem) => ['', '.weight', '.bias'].map((ending) => scope + stem + ending))
    .find((one) => rulesFor(own, one)?.some((rule) => rule.name === name));
  return stored ?? name;
}

/** The graph's tensors that a tensor of a file holds. Throws if it is unknown, or doesn't fit. */
export function placeTensor(
  file: string,
  stored: GgufTensor,
  own: TensorRules,
  specs: Graph['tensors'],
): PlacedTensor[] {
  const refuse = (code: 'architecture_unsupported' | 'file_damaged', problem: string): never => {
    const message = `The tensor "${stored.name}" in "${file}" ${problem}.`;
    throw new StagecoachError(code, message, OTHER_FILE);
  };
  const unknown = (): never =>
    refuse('architecture_unsupported', 'is none that Stagecoach knows in this model');
  const direct = rulesFor(own, stored.name);
  const rules = direct ?? joinedIn(stored.name)?.flatMap((part) => rulesFor(own, part) ?? []);
  const parts = (rules ?? unknown()).map((rule) => {
    const { shape, precision } = specs.get(rule.name) ?? unknown();
    // A table may have more or fewer rows than the embedding.
    return { rule, shape: precision === 'table' ? shape.with(0, stored.shape[0] ?? 1) : shape };
  });
  const [first] = parts;
  if (!first) return [];

  // A convolution's weights are `[channels, 1, kernel]`, and a stack's are `[experts, rows, columns]`.
  const axis = first.shape.length === 3 && first.shape[1] !== 1 ? 1 : 0;
  const counts = parts.map(({ shape }) => at(shape, axis));
  const ofMatrix = sum(counts);
  const whole = first.shape.with(axis, ofMatrix);
  const squeezed = (shape: readonly number[]): number[] => shape.filter((size) => size !== 1);
  if (!isDeepStrictEqual(squeezed(stored.shape), squeezed(whole))) {
    const [has, needs] = [stored.shape, whole].map((shape) => `[${shape.join(', ')}]`);
    refuse('file_damaged', `has the shape ${has}, and the metadata calls for ${needs}`);
  }
  if (rowWidthOf(whole) > MAX_ROW_WIDTH)
    refuse('file_damaged', `has rows of more than ${MAX_ROW_WIDTH} values`);
  return parts.map(({ rule: { name, values, rows }, shape }, index) => {
    // Only a type that we read has had its shape checked against the file's size.
    if (stored.bytes === 0 || (!rows && parts.length === 1)) return { name, values, shape, stored };
    if (!Number.isInteger((stored.bytes * rowWidthOf(whole)) / elementCount(whole)))
      refuse('file_damaged', `has ${stored.type} blocks that span several rows`);
    const before = direct ? 0 : sum(counts.slice(0, index));
    const taken = (rows?.() ?? rowRange(0, at(counts, index))).map((row) => before + row);
    return { name, values, shape, stored, rows: { taken, ofMatrix } };
  });
}

function joinedIn(stored: string): string[] | undefined {
  const [, layer = '', stem = '', ending = ''] = /^(blk\.\d+\.)(\w+)(\.\w+)$/.exec(stored) ?? [];
  return JOINED.get(stem)?.map((part) => layer + part + ending);
}

/** `file` is the path of the file that holds it, and `type` the stored tensor's. */
export function sourceTensorOf(placed: PlacedTensor, file: string, type: SourceType): SourceTensor {
  const { name, shape, stored, rows, values } = placed;
  const tensor = rows
    ? { name, shape, pieces: () => takenRows(placed, rows, file, type) }
    : tensorInFile(placed, file, type, stored.start);
  if (!values) return tensor;
  return {
    name,
    shape,
    async *pieces(): AsyncGenerator<Rows> {
      for await (const piece of tensor.pieces())
        yield { ...piece, type: 'F32', bytes: bytesOf((await floatsOf(piece)).map(values)) };
    },
  };
}

export async function floatsOf(rows: Rows): Promise<Float32Array> {
  return new Float32Array((await convertRows(rows, {})).data.buffer);
}

/** Reads the rows of a piece in the file's order, so that neighbours take one read. */
async function* takenRows(
  { shape, stored }: PlacedTensor,
  { taken, ofMatrix }: NonNullable<PlacedTensor['rows']>,
  file: string,
  type: SourceType,
): AsyncGenerator<Rows> {
  const width = rowWidthOf(shape);
  const rowBytes = rowBytesOf(type, width);
  const perPiece = Math.min(Math.ceil(PIECE_BYTES / rowBytes), taken.length);
  const bytes = Buffer.allocUnsafeSlow(perPiece * rowBytes);
  // A new buffer for each read would make V8 collect its whole heap again and again.
  const spare = Buffer.allocUnsafeSlow(bytes.length);
  for (let matrix = 0; matrix < stored.bytes; matrix += ofMatrix * rowBytes) {
    for (let first = 0; first < taken.length; first += perPiece) {
      const wanted = taken
        .slice(first, first + perPiece)
        .map((row, place) => ({ row, place }))
        .sort((a, b) => a.row - b.row);
      for (let start = 0, end = 1; start < wanted.length; start = end++) {
        const { row } = at(wanted, start);
        while (wanted[end]?.row === row + end - start) end++;
        const offset = stored.start + matrix + row * rowBytes;
        const run = await readBytes(file, offset, (end - start) * rowBytes, spare);
        for (const [index, { place }] of wanted.slice(start, end).entries())
          run.copy(bytes, place * rowBytes, index * rowBytes, (index + 1) * rowBytes);
      }
      const count = wanted.length;
      yield { type, count, width, bytes: bytes.subarray(0, count * rowBytes) };
    }
  }
}
