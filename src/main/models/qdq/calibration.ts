// Measures a prepared graph's tensors. The graph itself reduces each to a few numbers, so the tensors
// never leave the worker.
import type { ModelProto, NodeProto } from 'onnx-buf';
import { at } from '../../../shared/lists.ts';
import type { QdqFormat } from '../../../shared/qdq.ts';
import { valuesOf } from '../../../shared/tensor-values.ts';
import { bytesOf, DTYPES, type Tensor } from '../../../shared/tensor.ts';
import { Edit, withEdit } from '../lower/edit.ts';
import { integerAttribute } from '../nodes.ts';
import { declare, graphOf } from '../ports.ts';
import type { Range } from './grids.ts';
import { planOf, type Plan } from './plan.ts';
import { floatWeightsOf, shapeOf } from './weights.ts';

/**
 * The further output. It has the least and the greatest value of each measured tensor, and then the
 * mean of each channel that each convolution reads.
 */
export const MEASURES = 'stagecoach/measures';

/** Other inputs will reach further than the examples. Of 16 bits, this costs one. */
const HEADROOM = 2;

/** The least, the greatest and the mean of each of the `MEASURES` over some runs, as float32 in base64. */
export type Summary = Readonly<Record<'least' | 'most' | 'mean', string>>;

export function summaryOf(runs: readonly Tensor[]): Summary {
  const all = runs.map((run) => valuesOf(run) as Float32Array);
  const over = (join: (a: number, b: number) => number, divisor = 1): string => {
    const joined = all.reduce((a, b) => a.map((value, index) => join(value, at(b, index))));
    return Buffer.from(bytesOf(joined.map((value) => value / divisor))).toString('base64');
  };
  return { least: over(Math.min), most: over(Math.max), mean: over((a, b) => a + b, all.length) };
}

export function opsetOf({ opsetImport }: ModelProto): bigint {
  return opsetImport.find(({ domain }) => ['', 'ai.onnx'].includes(domain))?.version ?? 0n;
}

/** The planned convolutions, each with its input's number of axes and of channels. */
function convolutionsIn(
  model: ModelProto,
  { nodes }: Plan,
): { node: NodeProto; rank: number; channels: number }[] {
  const weights = floatWeightsOf(graphOf(model));
  return [...nodes].flatMap((node) => {
    const filters = node.opType === 'Conv' && weights.get(at(node.input, 1));
    if (!filters || weights.has(at(node.input, 0))) return [];
    const groups = Math.max(integerAttribute(node, 'group'), 1);
    return { node, rank: filters.dims.length, channels: at(shapeOf(filters), 1) * groups };
  });
}

/** Undefined if no node of it can be quantised. */
export function withMeasures(model: ModelProto): ModelProto | undefined {
  const graph = graphOf(model);
  const plan = planOf(graph);
  if (plan.nodes.size === 0) return undefined;
  const convolutions = convolutionsIn(model, plan);
  const edit = new Edit();
  for (const node of graph.node) edit.keep(node);
  const end = (name: string, operator: string): string => {
    const scalar = edit.node(operator, [name], `${name}/${operator}`, { keepdims: 0n });
    return edit.reshape(scalar, `${scalar}/listed`, [1]);
  };
  const means = (name: string, rank: number): string => {
    const axes = [...Array(rank).keys()].filter((axis) => axis !== 1);
    const [inputs, attributes] =
      opsetOf(model) < 18n
        ? [[name], { axes: axes.map(BigInt) }]
        : [[name, edit.constant('int64', axes)], undefined];
    return edit.node('ReduceMean', inputs, `${name}/means`, { ...attributes, keepdims: 0n });
  };
  const listed = (name: string): string[] => [end(name, 'ReduceMin'), end(name, 'ReduceMax')];
  // The runtime starts with the last nodes. Added in this order, each tensor is measured as soon as it
  // exists, and the worker need not hold them all.
  for (const name of plan.measured.toReversed()) {
    listed(name);
    const reader = convolutions.find(({ node }) => node.input[0] === name);
    if (reader) means(name, reader.rank);
  }
  const measures = [
    ...plan.measured.flatMap(listed),
    ...convolutions.map(({ node, rank }) => means(at(node.input, 0), rank)),
  ];
  edit.node('Concat', measures, MEASURES, { axis: 0n });
  const output = [...graph.output, declare(MEASURES, DTYPES.float32.onnx, null)];
  return withEdit(model, edit, { output });
}

export function withoutMeasures(model: ModelProto): ModelProto {
  const graph = graphOf(model);
  const edit = new Edit();
  for (const node of graph.node) edit.keep(node);
  return withEdit(model, edit, { output: graph.output.filter(({ name }) => name !== MEASURES) });
}

export interface Calibration {
  /** What each measured tensor's grid is to cover. */
  readonly ranges: Map<string, Range>;
  /** For each convolution, the mean of each channel of its input. */
  readonly means: ReadonlyMap<NodeProto, Float32Array>;
}

export function calibrationOf(
  model: ModelProto,
  plan: Plan,
  format: QdqFormat,
  summary: Summary,
): Calibration {
  const read = (text: string): Float32Array =>
    valuesOf({ dtype: 'float32', data: Buffer.from(text, 'base64') }) as Float32Array;
  const [least, most, mean] = [read(summary.least), read(summary.most), read(summary.mean)];
  // xint8's steps are coarse, so it pays to cut off what only some examples reach.
  const [lows, highs] = format === 'xint8' ? [mean, mean] : [least, most];
  const factor = format === 'a16w8' ? HEADROOM : 1;
  const rangeAt = (index: number): Range => [
    factor * at(lows, index),
    factor * at(highs, index + 1),
  ];
  let start = 2 * plan.measured.length;
  return {
    ranges: new Map(plan.measured.map((name, index) => [name, rangeAt(2 * index)])),
    means: new Map(
      convolutionsIn(model, plan).map(({ node, channels }) => [
        node,
        mean.subarray(start, (start += channels)),
      ]),
    ),
  };
}
