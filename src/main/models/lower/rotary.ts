import type { ModelProto, NodeProto, TensorProto } from 'onnx-buf';
import { at } from '../../../shared/lists.ts';
import { Flow, writesOf } from '../cut/flow.ts';
import { attributeNamed, integerAttribute } from '../nodes.ts';
import { graphOf } from '../ports.ts';
import { constantsOf, replaceNodes, scalarIn, TO_THE_END, type Edit, type Span } from './edit.ts';

interface Rotation {
  /** `[batch, tokens]` */
  readonly positions: string;
  /** The cosines and the sines, each `[positions, pairs]`. */
  readonly tables: readonly string[];
  readonly pairs: number;
  readonly interleaved: boolean;
  /** Whether heads may be longer than the part that turns. */
  readonly isPartial: boolean;
}

export function pairsIn(table: TensorProto | undefined): number | undefined {
  return table?.dims.length === 2 ? Number(table.dims[1]) : undefined;
}

/** Turns a `[batch, tokens, heads, size]` tensor by its tokens' positions. */
export function rotate(edit: Edit, input: string, rotation: Rotation): string {
  const { positions, tables, pairs, interleaved, isPartial } = rotation;
  const [cos = '', sin = ''] = tables.map((table) => {
    const rows = edit.node('Gather', [table, positions], `${table}/at/${positions}`);
    return edit.reshape(rows, `${rows}/heads`, [0, 0, 1, pairs]);
  });
  const [first, second] = [0, 1].map((half) => {
    const span: Span = interleaved ? [half, 2 * pairs, 2] : [half * pairs, (half + 1) * pairs];
    return edit.slice(input, `${input}/half_${half}`, 3, span);
  }) as [string, string];
  const combine = (operator: string, own: string, other: string): string => {
    const products = [
      edit.node('Mul', [own, cos], `${own}/cos`),
      edit.node('Mul', [other, sin], `${other}/sin`),
    ];
    return edit.node(operator, products, `${own}/turned`);
  };
  const halves = [combine('Sub', first, second), combine('Add', second, first)];
  let turned = edit.node('Concat', halves, `${input}/turned`, { axis: 3n });
  if (interleaved) {
    const order = Array.from({ length: pairs }, (_, pair) => [pair, pairs + pair]).flat();
    turned = edit.node('Gather', [turned, edit.constant('int32', order)], `${input}/woven`, {
      axis: 3n,
    });
  }
  if (!isPartial) return turned;
  const rest = edit.slice(input, `${input}/rest`, 3, [2 * pairs, TO_THE_END]);
  return edit.node('Concat', [turned, rest], `${input}/whole`, { axis: 3n });
}

/** Spells out each `RotaryEmbedding` that feeds fused attention, whose inputs have three axes. */
export function plainRotary(model: ModelProto): ModelProto {
  const graph = graphOf(model);
  const constants = constantsOf(graph);
  const attended = new Set(
    graph.node.flatMap(({ opType, input }) => (opType === 'GroupQueryAttention' ? input : [])),
  );
  return replaceNodes(model, (node, edit) => {
    if (node.opType !== 'RotaryEmbedding' || node.domain !== 'com.microsoft') return false;
    const [input = '', positions = '', ...tables] = node.input;
    const output = at(node.output, 0);
    const pairs = pairsIn(constants.get(at(tables, 0)));
    const turning = integerAttribute(node, 'rotary_embedding_dim');
    if (!pairs || !attended.has(output) || integerAttribute(node, 'is_packed_batching'))
      return false;
    if (turning !== 0 && turning !== 2 * pairs) return false;
    const isPartial = turning !== 0;
    const sizes = isPartial ? [integerAttribute(node, 'num_heads'), -1] : [-1, 2 * pairs];
    const heads = edit.reshape(input, `${output}/input`, [0, 0, ...sizes]);
    const interleaved = integerAttribute(node, 'interleaved') !== 0;
    const turned = rotate(edit, heads, { positions, tables, pairs, interleaved, isPartial });
    edit.reshape(turned, output, [0, 0, -1]);
    return true;
  });
}

/** Operators through which each position's angles depend on that position alone. */
const PER_POSITION = 'Cast Concat Div Identity MatMul Mul Transpose Unsqueeze'.split(' ');

/**
 * transformers' graphs compute their angles at every step, and float16 holds an angle of 2,000 only
 * to half a radian. After this pass the runtime computes all angles once, on the CPU, as it loads.
 */
export function tabulateAngles(model: ModelProto, positions: string, context: number): ModelProto {
  const flow = new Flow(graphOf(model));
  const inputs = graphOf(model).input.map(({ name }) => name);
  const foreign = flow.descendants(inputs.filter((name) => name !== positions));
  const measured = flow.descendants([positions]);
  const varying = flow.descendants([positions], ({ opType }) => opType !== 'Shape');
  const copied = new Set<NodeProto>();
  const forAll = (name: string): string => (measured.has(name) ? `${name}/all` : name);
  return replaceNodes(model, (node, edit) => {
    const [output = ''] = node.output;
    if (!['Cos', 'Sin'].includes(node.opType) || !varying.has(output)) return false;
    const steps = flow.ancestors([output]).filter((step) => measured.has(at(writesOf(step), 0)));
    const mixesPositions = (step: NodeProto): boolean =>
      step !== node && varying.has(at(writesOf(step), 0)) && !PER_POSITION.includes(step.opType);
    if (foreign.has(output) || steps.some(mixesPositions)) return false;
    edit.reshape(edit.range('int64', 0, context), forAll(positions), [1, context]);
    for (const step of steps.filter((step) => !copied.has(step))) {
      copied.add(step);
      const [input, written] = [step.input.map(forAll), step.output.map(forAll)];
      edit.keep({ ...step, name: at(written, 0), input, output: written });
    }
    const table = edit.reshape(forAll(output), `${output}/table`, [context, -1]);
    edit.node('Gather', [table, positions], output);
    return true;
  });
}

/**
 * Phi's exports choose between two pairs of tables by the length of the text. Where the context is
 * too short to need the second pair, this pass keeps only the first.
 */
export function keepShortTables(model: ModelProto, mask: string, context: number): ModelProto {
  const flow = new Flow(graphOf(model));
  const constants = constantsOf(graphOf(model));
  return replaceNodes(model, (node, edit) => {
    const branch = node.opType === 'If' && attributeNamed(node, 'else_branch')?.g;
    if (!branch) return false;
    const test = flow.producerOf(node.input[0], 'Greater');
    const length = flow.producerOf(test?.input[0], 'Gather');
    const shape = flow.producerOf(length?.input[0], 'Shape');
    const limit = scalarIn(constants.get(test?.input[1] ?? '')) ?? 0;
    if (shape?.input[0] !== mask || context > limit) return false;
    const own = constantsOf(branch);
    const tables = branch.output.flatMap(({ name }) => own.get(name) ?? []);
    if (tables.length !== node.output.length) return false;
    node.output.forEach((name, index) => edit.constants.set(name, { ...at(tables, index), name }));
    return true;
  });
}
