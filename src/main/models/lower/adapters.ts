// Makes a stage's graph for the CPU add adapters' updates to some of its products. Their values are
// inputs, which the worker binds for each run (worker/adapters/), so one graph serves all adapters.
import type { ModelProto, NodeProto, ValueInfoProto } from 'onnx-buf';
import {
  inputsOfMatrix,
  TOKEN_ADAPTERS,
  UPDATE_POOL,
  UPDATE_TABLE,
  type AdaptedMatrix,
} from '../../../shared/decoder/adapters.ts';
import { KERNEL_DOMAIN, KERNEL_PREFIX } from '../../../shared/kernels.ts';
import { DTYPES } from '../../../shared/tensor.ts';
import { misfit } from '../adapter.ts';
import { Flow } from '../cut/flow.ts';
import { makeNode } from '../nodes.ts';
import { declare, graphOf } from '../ports.ts';
import type { Product } from '../products.ts';
import { Edit, withEdit } from './edit.ts';
import { FLOAT, is } from './kernel-edit.ts';

/** Where `Linear` has its gate's inputs, and where the pool of updates goes (native/operators.c). */
const LINEAR_INPUT = { gate: 8, pool: 13 };

/** `products` are those of the stored graph that are to take updates, by their matrices' names. */
export function withAdapters(
  model: ModelProto,
  products: ReadonlyMap<string, Product>,
): { model: ModelProto; adapted: AdaptedMatrix[] } {
  const graph = graphOf(model);
  const flow = new Flow(graph);
  const isLinear = (node: NodeProto): boolean => is(node, `${KERNEL_DOMAIN}:Linear`);
  const adapted = [...products].map(([name, { rows, columns }]) => ({
    ...{ name, rows, columns },
    is_fused: flow.readersOf(name).some(isLinear),
  }));
  const plain = new Map<string, readonly [name: string, Product]>();
  for (const [name, product] of products) {
    if (flow.readersOf(name).some(isLinear)) continue;
    // Leaving an update out would give wrong answers without a sign.
    if (!flow.producerOf(product.output)) throw misfit(`the product with "${name}" can't take one`);
    plain.set(product.output, [name, product]);
  }

  const numbers = new Map(adapted.map(({ name }, index) => [name, BigInt(index + 1)]));
  const edit = new Edit();
  const inputs: ValueInfoProto[] = [];
  for (const node of graph.node) {
    const target = plain.get(node.output[0] ?? '');
    if (target) inputs.push(...addPlainUpdates(edit, node, ...target));
    else edit.keep(isLinear(node) ? withFusedUpdates(node, numbers) : node);
  }
  if (plain.size > 0) inputs.push(declare(TOKEN_ADAPTERS, DTYPES.int32.onnx, [null, null, 1]));
  if (plain.size < adapted.length) {
    inputs.push(declare(UPDATE_POOL, DTYPES.uint8.onnx, [null]));
    inputs.push(declare(UPDATE_TABLE, DTYPES.int32.onnx, [null]));
  }
  return { model: withEdit(model, edit, { input: [...graph.input, ...inputs] }), adapted };
}

function withFusedUpdates(node: NodeProto, numbers: ReadonlyMap<string, bigint>): NodeProto {
  const numberIn = (names: string[]): bigint =>
    names.map((name) => numbers.get(name)).find(Boolean) ?? 0n;
  const weights = numberIn(node.input.slice(0, LINEAR_INPUT.gate));
  const gate = numberIn(node.input.slice(LINEAR_INPUT.gate));
  if (weights + gate === 0n) return node;
  const own = Array.from({ length: LINEAR_INPUT.pool }, (_, index) => node.input[index] ?? '');
  const { attribute } = makeNode('Linear', [], [''], {
    adapted_weights: weights,
    adapted_gate: gate,
  });
  return {
    ...node,
    input: [...own, UPDATE_POOL, UPDATE_TABLE],
    attribute: [...node.attribute, ...attribute],
  };
}

/** Adds the product and its updates in standard operators. Returns the inputs that those read. */
function addPlainUpdates(
  edit: Edit,
  product: NodeProto,
  name: string,
  { input, output, rows, columns }: Product,
): ValueInfoProto[] {
  const { down, up, owners } = inputsOfMatrix(name);
  const own = (step: string): string => `${KERNEL_PREFIX}adapters/${name}/${step}`;
  const base = edit.keep({ ...product, output: product.output.with(0, own('base')) });
  const inner = edit.node('com.microsoft:FusedMatMul', [input, down], own('inner'), { transB: 1n });
  // Not a product with a mask: another adapter's overflow would then spoil this token too.
  const isOwn = edit.node('Equal', [TOKEN_ADAPTERS, owners], own('is_own'));
  const kept = edit.node('Where', [isOwn, inner, edit.constant('float32', 0)], own('kept'));
  edit.node('Add', [base, edit.node('MatMul', [kept, up], own('update'))], output);
  return [
    declare(owners, DTYPES.int32.onnx, [null]),
    declare(down, FLOAT, [null, columns]),
    declare(up, FLOAT, [null, rows]),
  ];
}
