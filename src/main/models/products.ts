// The matrix products in a graph that Stagecoach has built, which is where an adapter's updates go.
import type { ModelProto } from 'onnx-buf';
import { tiledTypeOfProduct } from './layers/tiled.ts';
import { integerAttribute } from './nodes.ts';
import { graphOf } from './ports.ts';
import { ROUNDED_TYPES } from './weights/quantize.ts';

export interface Product {
  /** The tensors that it reads and writes. */
  readonly input: string;
  readonly output: string;
  /** Of its matrix, which may be several of the checkpoint's tensors stacked. */
  readonly rows: number;
  readonly columns: number;
  /** Whether import has rounded it to 4 bits, which goes with balancing. */
  readonly isInt4: boolean;
}

/** By their matrices' names, such as `layers.0.mlp.up_proj.weight`. An ONNX export has none. */
export function productsIn(model: ModelProto): Map<string, Product> {
  const products = new Map<string, Product>();
  if (model.producerName !== 'stagecoach') return products;
  const { node: nodes, initializer } = graphOf(model);
  const shapes = new Map(initializer.map(({ name, dims }) => [name, dims.map(Number)]));
  for (const node of nodes) {
    const [[input = '', matrix = ''], [output = '']] = [node.input, node.output];
    const isFloat = node.opType === 'FusedMatMul' && integerAttribute(node, 'transB') === 1;
    const isGrouped = node.opType === 'MatMulNBits';
    const [shape, type] = [shapes.get(matrix), tiledTypeOfProduct(node)];
    if (!shape || !(isFloat || isGrouped || type)) continue;
    const [rows = 0, columns = 0] = isFloat
      ? shape
      : ['N', 'K'].map((name) => integerAttribute(node, name));
    const isInt4 = type ? type in ROUNDED_TYPES : isGrouped && integerAttribute(node, 'bits') === 4;
    products.set(matrix, { input, output, rows, columns, isInt4 });
  }
  return products;
}
