// A mixture of experts: many small MLPs, of which a router chooses a few for each token.
import { create } from '@bufbuild/protobuf';
import { GraphProtoSchema } from 'onnx-buf';
import { at } from '../../../shared/lists.ts';
import { DTYPES } from '../../../shared/tensor.ts';
import { makeNode, type Attributes } from '../nodes.ts';
import { declare } from '../ports.ts';
import { formatOf, groupsIn, zeroPointBytesIn } from '../weights/quantize.ts';
import { apply, multiply, sigmoid, type Graph, type Node, type Value } from './graph.ts';
import { gatedMlp, linear, type LinearOptions } from './linear.ts';

/** gpt-oss's: `(up + 1) * gate * sigmoid(alpha * gate)`, after both are cut off at `limit`. */
export interface Clamped {
  readonly alpha: number;
  readonly limit: number;
}

export interface Experts {
  readonly count: number;
  /** How many of them each token goes through. */
  readonly chosen: number;
  /** Of one expert's MLP. */
  readonly width: number;
  /** Whether the softmax is over the chosen experts alone, so that their weights add up to 1. */
  readonly renormalizes: boolean;
  /** SiLU, unless this says otherwise. GELU is the form with tanh. */
  readonly activation?: 'silu' | 'gelu' | Clamped;
  /** Whether each stack has a `.bias` of the shape `[count, rows]`. */
  readonly bias?: boolean;
  /** The name of a vector `[count]`. An expert's weight is multiplied by its element, after the softmax. */
  readonly scales?: string;
}

/** A logit for each expert. The matrix stays exact, since a small error would choose other experts. */
export function router(
  x: Value,
  name: string,
  count: number,
  { bias }: Pick<LinearOptions, 'bias'> = {},
): Value {
  return linear(x, name, count, { bias, precision: 'exact' });
}

/**
 * The weighted sum of the experts with the highest `logits`. Their tensors are the stacks
 * `NAME.gate_proj.weight`, `NAME.up_proj.weight` and `NAME.down_proj.weight`, each `[count, rows, columns]`.
 */
export function routedExperts(x: Value, logits: Value, name: string, experts: Experts): Value {
  const { graph } = x;
  const { count, chosen, width, activation = 'silu' } = experts;
  const output = graph.scoped(name);
  const nodes: Node[] = [];
  const step = (operator: string, inputs: string[], made: string, attributes?: Attributes) => {
    nodes.push([operator, inputs, [`${output}/${made}`], attributes]);
    return `${output}/${made}`;
  };
  const whole = (value: number | number[]): string =>
    graph.constant(
      `${output}/${graph.initializers.length}`,
      'int64',
      [value].flat(),
      Array.isArray(value) ? undefined : [],
    );
  const real = (value: number): string =>
    graph.constant(`${output}/${graph.initializers.length}`, 'float32', [value], []);

  const rows = step('Reshape', [x.name, whole([-1, x.width])], 'rows');
  const scores = step('Reshape', [logits.name, whole([-1, count])], 'scores');
  const [best, indexes] = [`${output}/best`, `${output}/indexes`];
  nodes.push(['TopK', [scores, whole([chosen])], [best, indexes]]);
  let shares = experts.renormalizes
    ? step('Softmax', [best], 'shares')
    : step('GatherElements', [step('Softmax', [scores], 'all'), indexes], 'shares', { axis: 1n });
  if (experts.scales) {
    const scales = graph.parameter(experts.scales, { shape: [count] });
    shares = step('Mul', [shares, step('Gather', [scales, indexes], 'scales')], 'scaled');
  }
  const weights = step('Reshape', [shares, whole([-1, 1])], 'weights');
  const choices = step('Reshape', [indexes, whole([-1])], 'choices');
  const used = step('Unique', [choices], 'used');
  const turns = step('Size', [used], 'turns');
  const zeros = step('ConstantOfShape', [step('Shape', [rows], 'size')], 'zeros');

  const start = nodes.length;
  const [turn, goes, before] = ['turn', 'goes', 'before'].map((one) => `${output}/${one}`) as [
    string,
    string,
    string,
  ];
  const expert = step('Gather', [used, turn], 'expert');
  const found = step('NonZero', [step('Equal', [choices, expert], 'is_own')], 'found');
  const picks = step('Reshape', [found, whole([-1])], 'picks');
  const tokens = step('Div', [picks, whole(chosen)], 'tokens');
  const project = (input: string, projection: string, N: number, K: number): string => {
    const { pieces, operator, attributes } = stackOf(graph, `${output}.${projection}`, [
      count,
      N,
      K,
    ]);
    const own = pieces.map((piece, index) =>
      step('Gather', [piece, expert], `${projection}/${index}`),
    );
    const product = step(operator, [input, ...own], projection, attributes);
    if (!experts.bias) return product;
    const biases = graph.parameter(`${name}.${projection}.bias`, { shape: [count, N] });
    return step(
      'Add',
      [product, step('Gather', [biases, expert], `${projection}/bias`)],
      `${projection}/biased`,
    );
  };
  const input = step('Gather', [rows, tokens], 'input');
  let [gate, up] = [
    project(input, 'gate_proj', width, x.width),
    project(input, 'up_proj', width, x.width),
  ];
  if (typeof activation === 'object') {
    gate = step('Min', [gate, real(activation.limit)], 'cut_gate');
    up = step(
      'Add',
      [step('Clip', [up, real(-activation.limit), real(activation.limit)], 'cut_up'), real(1)],
      'raised',
    );
  }
  const alpha = typeof activation === 'object' ? activation.alpha : 1;
  const active =
    activation === 'gelu'
      ? step('com.microsoft:FastGelu', [gate], 'active')
      : step('com.microsoft:QuickGelu', [gate], 'active', { alpha });
  const down = project(step('Mul', [active, up], 'gated'), 'down_proj', x.width, width);
  const weighted = step('Mul', [down, step('Gather', [weights, picks], 'own_weights')], 'weighted');
  const places = step('Reshape', [tokens, whole([-1, 1])], 'places');
  const after = step('ScatterND', [before, places, weighted], 'after', { reduction: 'add' });
  const goesOn = step('Identity', [goes], 'goes_on');
  const { bool, float32, int64 } = DTYPES;
  const body = create(GraphProtoSchema, {
    name: 'expert',
    node: nodes.splice(start).map((node) => makeNode(...node)),
    input: [
      declare(turn, int64.onnx, []),
      declare(goes, bool.onnx, []),
      declare(before, float32.onnx, null),
    ],
    output: [declare(goesOn, bool.onnx, []), declare(after, float32.onnx, null)],
  });
  const total = step('Loop', [turns, '', zeros], 'total', { body });
  nodes.push(['Reshape', [total, step('Shape', [x.name], 'shape')], [output]]);
  for (const node of nodes) graph.node(...node);
  return { graph, name: output, width: x.width };
}

/** Adds an MLP that every token goes through, times the sigmoid of the one-row matrix `gate`. */
export function withSharedExpert(
  routed: Value,
  x: Value,
  { name, gate, width }: { readonly name: string; readonly gate: string; readonly width: number },
): Value {
  const names = { gate: `${name}.gate_proj`, up: `${name}.up_proj`, down: `${name}.down_proj` };
  const share = sigmoid(linear(x, gate, 1, { precision: 'exact' }));
  return apply('Add', routed, [multiply(gatedMlp(x, names, width), share).name]);
}

function stackOf(
  graph: Graph,
  name: string,
  shape: [number, number, number],
): { pieces: string[]; operator: string; attributes: Attributes } {
  const [count, N, K] = shape;
  const spec = { shape, precision: 'sensitive' } as const;
  const tensors = [`${name}.weight`];
  graph.tensors.set(at(tensors, 0), spec);
  const format = formatOf(spec, graph.quantization);
  if (!format) {
    const pieces = [graph.stored(`${name}.weight`, shape, { tensors, piece: 'data' })];
    return { pieces, operator: 'com.microsoft:FusedMatMul', attributes: { transB: 1n } };
  }
  const { bits, groupSize } = format;
  const groups = groupsIn(K, format);
  const pieces = [
    graph.stored(
      `${name}.weight`,
      [count, N, groups, (groupSize * bits) / 8],
      { tensors, piece: 'data' },
      'uint8',
    ),
    graph.stored(`${name}.scales`, [count, N, groups], { tensors, piece: 'scales' }),
  ];
  if (bits === 4)
    pieces.push(
      graph.stored(
        `${name}.zero_points`,
        [count, N, zeroPointBytesIn(K, format)],
        { tensors, piece: 'zeroPoints' },
        'uint8',
      ),
    );
  const attributes = {
    K: BigInt(K),
    N: BigInt(N),
    bits: BigInt(bits),
    block_size: BigInt(groupSize),
    accuracy_level: 4n,
  };
  return { pieces, operator: 'com.microsoft:MatMulNBits', attributes };
}
