// Turns an adapter's modules into updates of its base's matrices, as those are stored.
import {
  bytesOfUpdates,
  MOST_RANK,
  MOST_UPDATES_OF_BLOCK,
  type Update,
} from '../../../../shared/decoder/adapters.ts';
import { StagecoachError } from '../../../../shared/errors.ts';
import { at, greatest, sum } from '../../../../shared/lists.ts';
import { formatSize } from '../../../../shared/sizes.ts';
import { bytesOf, elementCount } from '../../../../shared/tensor.ts';
import { MAX_ADAPTER_BLOCK_BYTES } from '../../adapter.ts';
import { checkFreeSpace } from '../../blobs.ts';
import { QUERY_KEY_VALUE } from '../../families/family.ts';
import type { Block } from '../../manifest.ts';
import { convertRows } from '../../weights/native.ts';
import type { SourceTensor } from '../../weights/source-tensor.ts';
import type { Job } from '../job.ts';
import type { Base, BaseMatrix } from './base.ts';
import { anotherBase, type Lora, type Module, type Target } from './lora.ts';

/** A module's share in one of the base's matrices. */
export interface Placed extends Omit<Target, 'name'> {
  readonly module: Module;
  readonly matrix: BaseMatrix;
  /** The module's row that is the matrix's first, unless `rows` says otherwise. */
  readonly firstRow: number;
}

const withoutLayer = (name: string): string => name.replace(/^layers\.\d+\./, '');

/** A layer that attends to an earlier one's keys and values may still have matrices for its own. */
function isUnread({ matrices }: Base, name: string): boolean {
  const [query, key, value] = QUERY_KEY_VALUE;
  const own = [key, value].find((part) => name.endsWith(`.${part}.weight`));
  return (
    own !== undefined &&
    matrices.has(name.replace(own, query)) &&
    !matrices.has(name.replace(own, key))
  );
}

/** In the order of the base's matrices. It reads no values, and throws unless the adapter fits. */
export function placeOn(base: Base, lora: Lora): Placed[] {
  const placed = lora.modules.flatMap((module) => {
    const targets = lora.targetsOf(module, base);
    return targets.some(({ name }) => isUnread(base, name))
      ? []
      : placeModule(base, module, targets);
  });
  if (placed.length === 0) throw anotherBase(base, 'it changes nothing that this model computes');
  const byName = new Map(placed.map((one) => [one.matrix.name, one]));
  if (byName.size < placed.length) throw anotherBase(base, 'two of its modules change one matrix');
  const blocks = new Set(placed.map(({ matrix }) => matrix.block));
  const last = greatest([...blocks]);
  const kinds = new Set([...byName.keys()].map(withoutLayer));
  const endsEarly = [...base.matrices.values()].some(
    ({ name, block }) => block > last && kinds.has(withoutLayer(name)),
  );
  if (lora.isOfAllLayers && endsEarly && blocks.size === last) {
    const layers = base.manifest.blocks.length - 2;
    throw anotherBase(base, `it is for all of ${last} layers, and that has ${layers}`);
  }
  return [...base.matrices.keys()].flatMap((name) => byName.get(name) ?? []);
}

function placeModule(base: Base, module: Module, targets: readonly Target[]): Placed[] {
  const shape = [at(module.up.shape, 0), at(module.down.shape, 1)];
  let firstRow = 0;
  const placed = targets.map(({ name, rows, columns }) => {
    const matrix = base.matrices.get(name);
    if (!matrix)
      throw anotherBase(base, `it changes "${module.name}", which is no projection of that`);
    firstRow += matrix.rows;
    return { module, matrix, rows, columns, firstRow: firstRow - matrix.rows };
  });
  const expected = [firstRow, placed[0]?.matrix.columns];
  if (shape.join() !== expected.join())
    throw anotherBase(
      base,
      `its "${module.name}" is [${shape.join(', ')}], and that has [${expected.join(', ')}]`,
    );
  const isOrder = (order: readonly number[] | undefined, length: number, axis: number): boolean =>
    !order || (order.length === length && order.every((place) => place < at(shape, axis)));
  if (
    placed.every(
      ({ matrix, rows, columns }) =>
        isOrder(rows, matrix.rows, 0) && isOrder(columns, matrix.columns, 1),
    )
  )
    return placed;
  throw new StagecoachError(
    'architecture_unsupported',
    `"${base.name}" does not say in which order a GGUF file has the rows of "${module.name}".`,
    'If the adapter is for this model, add the model again, and then the adapter.',
    'base',
  );
}

function updateOf({ matrix, module }: Placed): Update {
  const { stack, first, rows, columns } = matrix;
  return { matrix: stack, first, rows, columns, rank: at(module.down.shape, 0) };
}

/** One block for each of the base's. */
export async function storeUpdates(
  { blobs, report }: Job,
  base: Base,
  placed: readonly Placed[],
): Promise<Block[]> {
  const layers = base.manifest.blocks.map((_, index) =>
    placed.filter(({ matrix }) => matrix.block === index),
  );
  const sizes = layers.map((layer) => bytesOfUpdates(layer.map(updateOf)));
  const rank = greatest(placed.map((one) => updateOf(one).rank));
  const tooLarge = (what: string): StagecoachError =>
    new StagecoachError(
      'weight_format_unsupported',
      `The adapter has ${what}.`,
      'Merge it into its base, and add the result.',
    );
  if (rank > MOST_RANK) throw tooLarge(`the rank ${rank}, and the limit is ${MOST_RANK}`);
  if (greatest(sizes) > MAX_ADAPTER_BLOCK_BYTES)
    throw tooLarge(
      `${formatSize(greatest(sizes))} in one layer, and the limit is ${formatSize(MAX_ADAPTER_BLOCK_BYTES)}`,
    );
  if (layers.some(({ length }) => length > MOST_UPDATES_OF_BLOCK))
    throw tooLarge(`more than ${MOST_UPDATES_OF_BLOCK} modules in one layer`);
  checkFreeSpace(blobs.folder, sum(sizes));

  const blocks: Block[] = [];
  for (const [index, layer] of layers.entries()) {
    report({
      text: 'Storing the adapter',
      done_bytes: sum(sizes.slice(0, index)),
      total_bytes: sum(sizes),
    });
    async function* values(): AsyncGenerator<Uint8Array> {
      for (const one of layer) yield* (await valuesOf(base, one)).map(bytesOf);
    }
    blocks.push({
      graph: await blobs.write([Buffer.from(JSON.stringify(layer.map(updateOf)))]),
      weights: layer.length > 0 ? [await blobs.write(values())] : [],
      read_bytes: at(sizes, index),
      ...{ inputs: [], outputs: [], layers: 0, state: [], activations: [] },
    });
  }
  return blocks;
}

/** `down` and `up`, after all that import has done to the matrix itself. */
async function valuesOf({ record }: Base, placed: Placed): Promise<Float32Array[]> {
  const { module, matrix, firstRow } = placed;
  const { rank, rows, columns } = updateOf(placed);
  const [a, b] = [await floatsOf(module.down), await floatsOf(module.up)];
  const [columnFactors, rowFactors] = [matrix.columns_by, matrix.rows_by].map((name) => {
    const bytes = name === undefined ? undefined : record?.factors[name];
    return bytes && new Float32Array(new Uint8Array(bytes).buffer);
  });
  // A model from a GGUF file keeps that file's order of columns.
  const storedColumns = Object.values(record?.gguf.is_source ? record.gguf.rules : {})
    .flat()
    .find(({ name }) => `${name}.weight` === withoutLayer(matrix.name))?.columns;
  const scale = module.scale * (matrix.scale ?? 1);
  const [down, up] = [new Float32Array(rank * columns), new Float32Array(rank * rows)];
  for (let index = 0; index < rank; index++) {
    for (let column = 0; column < columns; column++) {
      const stored = storedColumns?.[column] ?? column;
      const value = at(a, index * columns + (placed.columns?.[column] ?? column));
      down[index * columns + stored] = value * (columnFactors?.[stored] ?? 1);
    }
    for (let row = 0; row < rows; row++) {
      const value = at(b, (placed.rows?.[row] ?? firstRow + row) * rank + index);
      up[index * rows + row] = (value * scale) / (rowFactors?.[row] ?? 1);
    }
  }
  if (down.every(Number.isFinite) && up.every(Number.isFinite)) return [down, up];
  const message = `The adapter's "${module.name}" has values that are NaN or infinite.`;
  throw new StagecoachError('file_damaged', message, 'Download it again, or use an earlier save.');
}

async function floatsOf(tensor: SourceTensor): Promise<Float32Array> {
  const bytes = new Uint8Array(4 * elementCount(tensor.shape));
  let filled = 0;
  for await (const rows of tensor.pieces()) {
    const { data } = await convertRows(rows, {});
    bytes.set(data, filled);
    filled += data.length;
  }
  return new Float32Array(bytes.buffer);
}
