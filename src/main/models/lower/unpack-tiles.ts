// Without our kernels, a product with tiles becomes `MatMulNBits` on an unpacked copy of its matrix.
import { create } from '@bufbuild/protobuf';
import { TensorProtoSchema, type ModelProto, type NodeProto } from 'onnx-buf';
import { at } from '../../../shared/lists.ts';
import { externalDataOf, externalFields } from '../../../shared/onnx/walk.ts';
import { byteCount, DTYPES, elementCount } from '../../../shared/tensor.ts';
import type { Blobs } from '../blobs.ts';
import { Body, calledOperator, withCalledFunctions } from '../layers/functions.ts';
import { lookUpUnpacked, TILED_LOOKUP, timesUnpacked } from '../layers/tiled.ts';
import { hashSchema } from '../manifest.ts';
import { renameTensors } from '../nodes.ts';
import { graphOf } from '../ports.ts';
import { onAllCores } from '../weights/cores.ts';
import { tiledShape, tiledTypeOf, unpackedPieces } from '../weights/tiles.ts';
import { copyOf, unpackedFile, type Copy, type Tiles } from '../weights/unpacked.ts';
import { constantsOf, replaceNodes, type Edit } from './edit.ts';
import { formatOfLookup, formatOfProduct } from './kernel-tiles.ts';

/**
 * Returns the same model if it has no such product. An accelerator needs `withLookups` too: it would
 * take parts of a lookup's function, which picks floats apart, and compute those in float16.
 */
export async function unpackTiles(
  model: ModelProto,
  blobs: Blobs,
  { withLookups = false } = {},
): Promise<ModelProto> {
  const products = readersIn(model, withLookups);
  if (products.size === 0) return model;
  const files = new Map(
    await onAllCores(
      [...new Set(products.values())],
      async (tiles) => [tiles, await unpackedFile(blobs, tiles)] as const,
    ),
  );
  const unpacked = replaceNodes(model, (node, edit) => {
    const tiles = products.get(node);
    if (tiles) addUnpacked(edit, node, tiles, files.get(tiles) ?? '');
    return tiles !== undefined;
  });
  return withCalledFunctions(unpacked);
}

/** The files that `unpackTiles` needs on the disk. */
export function copiesFor(model: ModelProto, { withLookups = false } = {}): Copy[] {
  return [...new Set(readersIn(model, withLookups).values())].map(copyOf);
}

/** Each file is unpacked in one way only, or a peer's graph could fill the disk with copies of it. */
function readersIn(model: ModelProto, withLookups: boolean): Map<NodeProto, Tiles> {
  const constants = constantsOf(graphOf(model));
  const [products, byHash] = [new Map<NodeProto, Tiles>(), new Map<string, Tiles>()];
  for (const node of graphOf(model).node) {
    const lookup = withLookups ? formatOfLookup(node, constants) : undefined;
    const {
      format = 0,
      N: rows = 0,
      K: columns = 0,
    } = lookup ?? formatOfProduct(node, constants) ?? {};
    const [type, tensor] = [tiledTypeOf(format), constants.get(node.input[lookup ? 0 : 1] ?? '')];
    const place = tensor && externalDataOf(tensor);
    if (!type || place?.offset !== 0 || !hashSchema.safeParse(place.location).success) continue;
    if (place.length !== elementCount(tiledShape(type, rows, columns))) continue;
    const tiles = byHash.get(place.location) ?? { hash: place.location, type, rows, columns };
    byHash.set(tiles.hash, tiles);
    if (tiles.type === type && tiles.rows === rows && tiles.columns === columns)
      products.set(node, tiles);
  }
  return products;
}

function addUnpacked(edit: Edit, call: NodeProto, tiles: Tiles, file: string): void {
  const { type, rows, columns } = tiles;
  const isLookup = calledOperator(call) === TILED_LOOKUP;
  const [input, output] = [at(call.input, isLookup ? 1 : 0), at(call.output, 0)];
  const body = new Body();
  const x = body.name();
  const own = (name: string): string => `${output}/unpacked/${name}`;
  let offset = 0;
  const pieces = unpackedPieces(type, rows, columns).map(({ dtype, shape }) => {
    const [name, bytes] = [body.name(), byteCount(dtype, shape)];
    // A lookup wants each row's levels in one piece.
    const [filled = 0, ...row] = shape;
    const dims = (isLookup ? [filled, elementCount(row)] : shape).map(BigInt);
    const fields = { name: own(name), dataType: DTYPES[dtype].onnx, dims };
    const place = externalFields(file, offset, bytes);
    edit.constants.set(fields.name, create(TensorProtoSchema, { ...fields, ...place }));
    offset += bytes;
    return name;
  });
  const result = isLookup
    ? lookUpUnpacked(body, x, pieces, type, columns)
    : timesUnpacked(body, x, pieces, type, rows, columns);
  for (const node of body.nodes) {
    const renamed = renameTensors(node, (name) =>
      name === x ? input : name === result ? output : own(name),
    );
    edit.keep({ ...renamed, name: at(renamed.output, 0) });
  }
}
