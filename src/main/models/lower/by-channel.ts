// Gives each product with a stored matrix one of the forms of weights/by-channel.ts.
import { create } from '@bufbuild/protobuf';
import {
  OperatorSetIdProtoSchema,
  TensorProtoSchema,
  type ModelProto,
  type NodeProto,
  type TensorProto,
} from 'onnx-buf';
import { at, uniqueBy } from '../../../shared/lists.ts';
import { externalDataOf, externalFields } from '../../../shared/onnx/walk.ts';
import { byteCount, dtypeOfOnnx, DTYPES } from '../../../shared/tensor.ts';
import type { Blobs } from '../blobs.ts';
import { Flow } from '../cut/flow.ts';
import { withCalledFunctions } from '../layers/functions.ts';
import { hashSchema } from '../manifest.ts';
import { attributeNamed, inlineTensor, integerAttribute, makeNode } from '../nodes.ts';
import { graphOf } from '../ports.ts';
import { channelsOf, copyIn, halvesOf, type Form } from '../weights/by-channel.ts';
import { isRounded, type Matrix, type Numbers } from '../weights/matrix-rows.ts';
import { tiledTypeOf } from '../weights/tiles.ts';
import type { Copy } from '../weights/unpacked.ts';
import { constantsOf, numbersIn, replaceNodes, type Edit } from './edit.ts';
import { FLOAT, HALF, hasOnly, is } from './kernel-edit.ts';
import { groupedLinear } from './kernel-linears.ts';
import { formatOfProduct } from './kernel-tiles.ts';
import type { Needs } from './needs.ts';
import type { Rewriting } from './rewriting.ts';
import { copiesFor } from './unpack-tiles.ts';

type Constants = ReadonlyMap<string, TensorProto>;

interface Product {
  readonly matrix: Matrix;
  /** The element type of its input and its output. */
  readonly type: number;
  readonly bias?: string;
}

/** Which matrices change, and how. */
export interface Choice {
  /** What quantised matrices become. */
  readonly form: Form;
  /** Whether the others become float16, which lets a decoder's graphs share them. */
  readonly withFloats: boolean;
}

/** Undefined for a device that takes matrices as they are. */
export function choiceFor({ matrixForm }: Needs, isDecoder: boolean): Choice | undefined {
  // Rounding would take up all of another graph's tolerance, which is tighter.
  return matrixForm && { form: isDecoder ? matrixForm : 'float16', withFloats: isDecoder };
}

function productsIn(model: ModelProto, choice: Choice): Map<NodeProto, Product & { form: Form }> {
  const graph = graphOf(model);
  const [constants, flow] = [constantsOf(graph), new Flow(graph)];
  const products = new Map<NodeProto, Product & { form: Form }>();
  for (const node of graph.node) {
    const product =
      tiledProduct(node, constants) ??
      groupedProduct(node, constants) ??
      (choice.withFloats ? floatProduct(node, constants, flow) : undefined);
    if (!product) continue;
    const form = isRounded(product.matrix) ? choice.form : 'float16';
    products.set(node, { ...product, form });
  }
  return products;
}

/** The files that `byChannel` needs on the disk, and those for the tiles that are unpacked after it. */
export function channelCopiesFor(model: ModelProto, choice: Choice): Copy[] {
  const products = productsIn(model, choice);
  const copies = [...products.values()].map(({ form, matrix }) => copyIn(form, matrix));
  const graph = graphOf(model);
  const rest = {
    ...model,
    graph: { ...graph, node: graph.node.filter((one) => !products.has(one)) },
  };
  return [...uniqueBy(copies, ({ name }) => name), ...copiesFor(rest, { withLookups: true })];
}

/** It must come before tiles are unpacked, which would make a second copy of them. */
export async function byChannel(work: Rewriting, blobs: Blobs, choice: Choice): Promise<void> {
  await work.apply('8 bits by channel', (model) => inForm('int8', model, blobs, choice));
  await work.apply('float16 matrices', (model) => inForm('float16', model, blobs, choice));
}

async function inForm(
  form: Form,
  model: ModelProto,
  blobs: Blobs,
  choice: Choice,
): Promise<ModelProto> {
  const products = new Map([...productsIn(model, choice)].filter(([, one]) => one.form === form));
  if (products.size === 0) return model;
  const files = new Map<NodeProto, { file: string; scales?: Uint8Array }>();
  for (const [node, { matrix }] of products) {
    files.set(
      node,
      form === 'int8' ? await channelsOf(blobs, matrix) : { file: await halvesOf(blobs, matrix) },
    );
  }
  const replaced = replaceNodes(model, (node, edit) => {
    const [product, copy] = [products.get(node), files.get(node)];
    if (product && copy) addProduct(edit, node, product, copy);
    return product !== undefined;
  });
  const contributed = create(OperatorSetIdProtoSchema, { domain: 'com.microsoft', version: 1n });
  const opsetImport = uniqueBy([...model.opsetImport, contributed], ({ domain }) => domain);
  return withCalledFunctions({ ...replaced, opsetImport });
}

/**
 * The plugin shares a matrix only if it is still in its file when the runtime hands the graph over. So
 * nothing that the runtime would fold may read it: no cast, and no transposition.
 */
function addProduct(
  edit: Edit,
  node: NodeProto,
  { matrix: { rows, columns }, type, bias }: Product,
  { file, scales }: { file: string; scales?: Uint8Array },
): void {
  const [input, output] = [at(node.input, 0), at(node.output, 0)];
  const own = (name: string): string => `${output}/by_channel/${name}`;
  const cast = (from: string, name: string, to: number): string =>
    edit.node('Cast', [from], name, { to: BigInt(to) });
  const dtype = scales ? 'int8' : 'float16';
  let factor = own('matrix');
  const fields = { name: factor, dataType: DTYPES[dtype].onnx, dims: [rows, columns].map(BigInt) };
  const place = externalFields(file, 0, byteCount(dtype, [rows, columns]));
  edit.constants.set(factor, create(TensorProtoSchema, { ...fields, ...place }));
  if (scales) {
    // With scales from a file, which become inputs, the compiler expects to take eleven times as long.
    const name = own('scales');
    edit.constants.set(name, inlineTensor({ name, dtype: 'float32', shape: [rows], data: scales }));
    const wide = edit.node('com.microsoft:DequantizeLinear', [factor, name], own('wide'), {
      axis: 0n,
    });
    factor = cast(wide, own('narrow'), HALF);
  }
  const narrow = type === HALF ? input : cast(input, `${input}/by_channel`, HALF);
  const unbiased = bias ? own('unbiased') : output;
  const result = type === HALF ? unbiased : own('product');
  const product = makeNode('com.microsoft:FusedMatMul', [narrow, factor], [result], { transB: 1n });
  edit.keep({ ...product, name: node.name });
  if (type !== HALF) cast(result, unbiased, type);
  if (bias) edit.node('Add', [unbiased, bias], output);
}

/** The hash of the file that holds a tensor and nothing else. A peer may have written the graph. */
function fileOf(tensor: TensorProto | undefined): string | undefined {
  const [place, dtype] = [tensor && externalDataOf(tensor), dtypeOfOnnx(tensor?.dataType ?? 0)];
  if (!tensor || !dtype || place?.offset !== 0) return undefined;
  const isWhole = place.length === byteCount(dtype, tensor.dims.map(Number));
  return isWhole && hashSchema.safeParse(place.location).success ? place.location : undefined;
}

function tiledProduct(node: NodeProto, constants: Constants): Product | undefined {
  const { format = 0, N: rows = 0, K: columns = 0 } = formatOfProduct(node, constants) ?? {};
  const [type, hash] = [tiledTypeOf(format), fileOf(constants.get(node.input[1] ?? ''))];
  if (!type || !hash) return undefined;
  return { matrix: { kind: 'tiles', hash, rows, columns, type }, type: FLOAT };
}

function groupedProduct(node: NodeProto, constants: Constants): Product | undefined {
  const linear = groupedLinear(node, constants);
  if (!linear || !('bits' in linear.format)) return undefined;
  const { type, weights } = linear;
  const { N: rows, K: columns, bits, block_size: groupSize } = linear.format;
  const numbersOf = (name: string, dtype: Numbers['dtype']): Numbers | undefined => {
    const from = fileOf(constants.get(name)) ?? numbersIn(constants.get(name));
    return from === undefined ? undefined : { from, dtype };
  };
  const floats = type === HALF ? 'float16' : 'float32';
  const [hash, scales] = [fileOf(constants.get(weights.levels)), numbersOf(weights.scales, floats)];
  const zeroPoints =
    numbersOf(weights.zeroPoints, 'uint8') ?? numbersOf(weights.floatZeroPoints, floats);
  if (!hash || !scales || (node.input[3] && !zeroPoints)) return undefined;
  const groups = { bits, groupSize, scales, zeroPoints };
  return { matrix: { kind: 'groups', hash, rows, columns, ...groups }, type, bias: weights.bias };
}

/** Import writes a checkpoint's with `transB`. An export has columns, or transposes its tied table. */
function floatProduct(node: NodeProto, constants: Constants, flow: Flow): Product | undefined {
  const isFused =
    is(node, 'com.microsoft:FusedMatMul') &&
    hasOnly(node, ['transB']) &&
    integerAttribute(node, 'transB') === 1;
  if (!isFused && !is(node, 'MatMul')) return undefined;
  const turn = isFused ? undefined : flow.producerOf(node.input[1], 'Transpose');
  if (turn && (attributeNamed(turn, 'perm')?.ints.join() ?? '1,0') !== '1,0') return undefined;
  const tensor = constants.get((turn ? turn.input[0] : node.input[1]) ?? '');
  const hash = fileOf(tensor);
  const isHalf = tensor?.dataType === HALF;
  if (!hash || tensor?.dims.length !== 2 || !(isHalf || tensor.dataType === FLOAT))
    return undefined;
  const isByColumn = !isFused && !turn;
  const [rows = 0, columns = 0] = (isByColumn ? tensor.dims.toReversed() : tensor.dims).map(Number);
  return {
    matrix: { kind: 'floats', hash, rows, columns, isHalf, isByColumn },
    type: tensor.dataType,
  };
}
