// A mixture of experts: many small MLPs, of which a router chooses a few for each token.
import { create } from '@bufbuild/protobuf';
import { GraphProtoSchema } from 'onnx-buf';
import { at } from '../../../shared/lists.ts';
import { DTYPES } from '../../../shared/tensor.ts';
import { sha256 } from '../blobs.ts';
import { makeNode, type Attributes } from '../nodes.ts';
import { declare } from '../ports.ts';
import type { Body } from './functions.ts';
import { apply, multiply, sigmoid, type Value } from './graph.ts';
import { gatedMlp, linear, storedMatrix, type LinearOptions, type StoredMatrix } from './linear.ts';

/**
 * The function that a graph calls. Its inputs are `x`, the logits, the pieces of each projection, then
 * the three biases if `has_bias`, and the scales if `has_scales`. A projection's attributes begin with
 * its name: `gate_operator`, `gate_pieces`, and those of that operator, such as `gate_K`.
 */
export const EXPERTS = 'Experts';
export const PROJECTIONS = ['gate', 'up', 'down'] as const;

/** As in native/experts.h. */
export const MOST_EXPERTS = { count: 4096, chosen: 64 };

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
  const { count, width, bias, scales } = experts;
  const shapes = { gate: [width, x.width], up: [width, x.width], down: [x.width, width] };
  const stacks = PROJECTIONS.map((projection) => {
    const own = graph.scoped(`${name}.${projection}_proj`);
    // Experts can't be balanced: all of them, and the router, read one input. So they get small groups.
    const spec = { shape: [count, ...shapes[projection]], precision: 'sensitive' } as const;
    graph.tensors.set(`${own}.weight`, spec);
    return storedMatrix(graph, own, [`${own}.weight`], spec.shape, spec.precision);
  });
  const biases = PROJECTIONS.filter(() => bias).map((projection, index) =>
    graph.parameter(`${name}.${projection}_proj.bias`, { shape: [count, at(stacks, index).rows] }),
  );
  const further = scales ? [graph.parameter(scales, { shape: [count] })] : [];
  const attributes = attributesOf(experts, stacks);
  const described = JSON.stringify([x.width, width, attributes], (_, value: unknown) =>
    typeof value === 'bigint' ? Number(value) : value,
  );
  const output = graph.call({
    operator: EXPERTS,
    variant: sha256(Buffer.from(described)).slice(0, 12),
    inputs: [x.name, logits.name, ...stacks.flatMap(({ pieces }) => pieces), ...biases, ...further],
    output: graph.scoped(name),
    attributes,
    body: (body, inputs) => loopOverExperts(body, inputs, experts, stacks),
  });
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

function attributesOf(experts: Experts, stacks: readonly StoredMatrix[]): Attributes {
  const { activation = 'silu' } = experts;
  const attributes: Attributes = {
    count: BigInt(experts.count),
    chosen: BigInt(experts.chosen),
    renormalizes: BigInt(experts.renormalizes),
    has_bias: BigInt(Boolean(experts.bias)),
    has_scales: BigInt(Boolean(experts.scales)),
    ...(typeof activation === 'string' ? { activation } : { activation: 'clamped', ...activation }),
  };
  for (const [index, { operator, pieces, attributes: own }] of stacks.entries()) {
    for (const [key, value] of Object.entries({ operator, pieces: BigInt(pieces.length), ...own }))
      attributes[`${at(PROJECTIONS, index)}_${key}`] = value;
  }
  return attributes;
}

/** Takes each expert that any token chose once, and multiplies all of its tokens together. */
function loopOverExperts(
  body: Body,
  [x = '', logits = '', ...weights]: string[],
  experts: Experts,
  stacks: readonly StoredMatrix[],
): string {
  const pieces = stacks.map((stack) => weights.splice(0, stack.pieces.length));
  const biases = experts.bias ? weights.splice(0, stacks.length) : [];
  const rows = body.reshape(x, [-1, at(stacks, 2).rows]);
  const { choices, shares } = route(body, logits, experts, weights[0]);
  const used = body.node('Unique', [choices]);
  const zeros = body.node('ConstantOfShape', [body.node('Shape', [rows])]);

  const start = body.nodes.length;
  const [turn, goes, before] = [body.name(), body.name(), body.name()];
  const expert = body.node('Gather', [used, turn]);
  const own = (stacked: string): string => body.node('Gather', [stacked, expert]);
  const picks = body.reshape(body.node('NonZero', [body.node('Equal', [choices, expert])]), [-1]);
  const tokens = body.node('Div', [picks, body.constant('int64', experts.chosen)]);
  const project = (input: string, index: number): string => {
    const { operator, attributes } = at(stacks, index);
    const product = body.node(operator, [input, ...at(pieces, index).map(own)], attributes);
    return experts.bias ? body.node('Add', [product, own(at(biases, index))]) : product;
  };
  const input = body.node('Gather', [rows, tokens]);
  const result = project(gated(body, project(input, 0), project(input, 1), experts), 2);
  const weighted = body.node('Mul', [result, body.node('Gather', [shares, picks])]);
  const places = body.reshape(tokens, [-1, 1]);
  const after = body.node('ScatterND', [before, places, weighted], { reduction: 'add' });
  const goesOn = body.node('Identity', [goes]);

  const [bool, float32, int64] = [DTYPES.bool.onnx, DTYPES.float32.onnx, DTYPES.int64.onnx];
  const eachExpert = create(GraphProtoSchema, {
    name: 'expert',
    node: body.nodes.splice(start),
    input: [declare(turn, int64, []), declare(goes, bool, []), declare(before, float32, null)],
    output: [declare(goesOn, bool, []), declare(after, float32, null)],
  });
  const total = body.node('Loop', [body.node('Size', [used]), '', zeros], { body: eachExpert });
  return body.node('Reshape', [total, body.node('Shape', [x])]);
}

/** Each token's chosen experts, one token after another, and a column of their weights. */
function route(
  body: Body,
  logits: string,
  { count, chosen, renormalizes }: Experts,
  scales: string | undefined,
): { choices: string; shares: string } {
  const scores = body.reshape(logits, [-1, count]);
  const [size, best, indexes] = [body.constant('int64', [chosen]), body.name(), body.name()];
  body.nodes.push(makeNode('TopK', [scores, size], [best, indexes]));
  const odds = renormalizes
    ? body.node('Softmax', [best])
    : body.node('GatherElements', [body.node('Softmax', [scores]), indexes], { axis: 1n });
  const shares = scales ? body.node('Mul', [odds, body.node('Gather', [scales, indexes])]) : odds;
  return { choices: body.reshape(indexes, [-1]), shares: body.reshape(shares, [-1, 1]) };
}

function gated(body: Body, gate: string, up: string, { activation = 'silu' }: Experts): string {
  const swish = (input: string, alpha: number): string =>
    body.node('com.microsoft:QuickGelu', [input], { alpha });
  if (activation === 'silu') return body.node('Mul', [swish(gate, 1), up]);
  if (activation === 'gelu')
    return body.node('Mul', [body.node('com.microsoft:FastGelu', [gate]), up]);
  const number = (value: number): string => body.constant('float32', value);
  const { alpha, limit } = activation;
  const cut = body.node('Clip', [up, number(-limit), number(limit)]);
  const opened = swish(body.node('Min', [gate, number(limit)]), alpha);
  return body.node('Mul', [opened, body.node('Add', [cut, number(1)])]);
}
