// The QDQ form: each node that an NPU is to compute on integers reads from `DequantizeLinear` and
// writes to `QuantizeLinear`. Any runtime can also run that as it stands, in float32.
import type { ModelProto, NodeProto, TensorProto } from 'onnx-buf';
import { at } from '../../../shared/lists.ts';
import type { QdqFormat } from '../../../shared/qdq.ts';
import type { Blobs } from '../blobs.ts';
import { Flow, writesOf } from '../cut/flow.ts';
import { Edit, scalarIn, withEdit } from '../lower/edit.ts';
import { attributeNamed, makeNode } from '../nodes.ts';
import { graphOf } from '../ports.ts';
import { calibrationOf, opsetOf, type Calibration, type Summary } from './calibration.ts';
import { Filters } from './convolutions.ts';
import {
  activationGrid,
  levelsOf,
  rangeOf,
  roundingErrors,
  weightGrid,
  type Grid,
  type Range,
} from './grids.ts';
import { MOVES, operandsOf, planOf, PRODUCTS, WEIGHTED, type Plan } from './plan.ts';
import { floatWeightsOf, readWeight, shapeOf, writeWeight } from './weights.ts';

/** A score that is this far below another gets a share of 1e-7 of that one's. */
const MASKED_GAP = 16;
/** Exporters mask with -10,000 or less, and an NPU makes its masks in float16. */
const MASKED_SCORE = -10_000;
/** Qualcomm's compiler wants exactly these at 16 bits. */
const FIXED_GRIDS: Partial<Record<string, Grid>> = {
  Sigmoid: { dtype: 'uint16', scale: 2 ** -16, zeroPoint: 0 },
  Softmax: { dtype: 'uint16', scale: 2 ** -16, zeroPoint: 0 },
  Tanh: { dtype: 'uint16', scale: 2 ** -15, zeroPoint: 2 ** 15 },
};
/** In xint8, AMD's NPU shifts a product's sums right by 0 to this many bits. */
const MOST_SHIFT = 16;

export function toQdq(
  model: ModelProto,
  format: QdqFormat,
  summary: Summary,
  blobs: Blobs,
): Promise<ModelProto> {
  return new QdqRewrite(model, format, summary, blobs).run();
}

class QdqRewrite {
  private readonly edit = new Edit();
  private readonly flow: Flow;
  private readonly plan: Plan;
  private readonly weights: Map<string, TensorProto>;
  private readonly ranges: Calibration['ranges'];
  private readonly means: Calibration['means'];
  /** For each tensor that has been rounded: its grid, and the name to read it by. */
  private readonly rounded = new Map<string, { grid: Grid; name: string }>();
  /** Before operator set 21, only the runtime's own pair of operators takes 16 bits. */
  private readonly domain: string;

  constructor(
    private readonly model: ModelProto,
    private readonly format: QdqFormat,
    summary: Summary,
    private readonly blobs: Blobs,
  ) {
    const graph = graphOf(model);
    this.flow = new Flow(graph);
    this.plan = planOf(graph);
    this.weights = floatWeightsOf(graph);
    ({ ranges: this.ranges, means: this.means } = calibrationOf(model, this.plan, format, summary));
    this.domain = opsetOf(model) < (format === 'a16w8' ? 21n : 10n) ? 'com.microsoft:' : '';
  }

  async run(): Promise<ModelProto> {
    await this.findRanges();
    const absorbed = new Set<NodeProto>();
    for (const node of this.flow.graph.node) {
      if (absorbed.has(node)) continue;
      if (!this.isRounded(node)) {
        this.edit.keep(this.plan.maskNodes.has(node) ? this.withFiniteMask(node) : node);
        continue;
      }
      const clip = this.clipAfter(node);
      if (clip) absorbed.add(clip);
      await this.addRounded(node, clip);
    }
    return withEdit(this.model, this.edit);
  }

  /**
   * Adds the weights' ranges to the measured ones, and narrows the masks'. A mask's "minus a lot" would
   * take up all levels, and examples without padding don't show it at all. It need only be well below the scores.
   */
  private async findRanges(): Promise<void> {
    const { ranges, plan } = this;
    for (const name of new Set([...plan.nodes].flatMap(({ input }) => input))) {
      const weight = this.weights.get(name);
      if (weight) ranges.set(name, rangeOf(await readWeight(this.blobs, weight)));
    }
    const masks = new Map<string, Range>();
    for (const { node, scores, mask } of plan.maskings) {
      const output = at(node.output, 0);
      const [[least, most], [maskLeast, maskMost]] = [this.rangeOf(scores), this.rangeOf(mask)];
      // A classifier's bias before its softmax is no mask.
      if (this.weights.has(mask) && maskLeast > MASKED_SCORE / 10) continue;
      const top = Math.max(maskMost, 0);
      const bottom = Math.min(least, 0) - MASKED_GAP - Math.max(most, 0) - top;
      masks.set(mask, [Math.min(bottom, masks.get(mask)?.[0] ?? 0), top]);
      ranges.set(output, [Math.min(least, 0) - MASKED_GAP, this.rangeOf(output)[1]]);
    }
    for (const [name, range] of masks) ranges.set(name, range);
  }

  private rangeOf(name: string): Range {
    return this.ranges.get(name) ?? [NaN, NaN];
  }

  /** No grid holds infinity or NaN, so a node that has met them stays float32. */
  private isRounded(node: NodeProto): boolean {
    if (!this.plan.nodes.has(node)) return false;
    const operands = operandsOf(node).map((place) => at(node.input, place));
    const hasGrid = (name: string): boolean =>
      this.rounded.has(name) || this.rangeOf(name).every((end) => Math.abs(end) < 1e30);
    return [...operands, ...(MOVES.has(node.opType) ? [] : writesOf(node))].every(hasGrid);
  }

  private withFiniteMask(node: NodeProto): NodeProto {
    const input = node.input.map((name) => {
      const weight = this.weights.get(name);
      const isHuge = weight?.dims.length === 0 && (scalarIn(weight) ?? 0) < MASKED_SCORE;
      return isHuge ? this.edit.constant('float32', MASKED_SCORE) : name;
    });
    return { ...node, input };
  }

  /** The ReLU or the clip that alone reads a node's result. An NPU does it as a part of that node. */
  private clipAfter(node: NodeProto): NodeProto | undefined {
    const output = at(node.output, 0);
    const [reader, other] = this.flow.readersOf(output);
    const isAlone = !other && !this.flow.graph.output.some(({ name }) => name === output);
    const canAbsorb = PRODUCTS.has(node.opType) || node.opType === 'Add';
    if (!reader || !isAlone || !canAbsorb || !this.isRounded(reader)) return undefined;
    return this.limitsOf(reader) ? reader : undefined;
  }

  /** Undefined unless the node only cuts values off, at limits that have zero between them. */
  private limitsOf(node: NodeProto): Range | undefined {
    if (node.opType === 'Relu') return [0, Infinity];
    if (node.opType !== 'Clip') return undefined;
    const [least = NaN, most = NaN] = ['min', 'max'].map(
      (name, index) =>
        attributeNamed(node, name)?.f ?? scalarIn(this.weights.get(node.input[index + 1] ?? '')),
    );
    return least === 0 && most > 0 ? [least, most] : undefined;
  }

  private async addRounded(node: NodeProto, clip: NodeProto | undefined): Promise<void> {
    const { edit, format } = this;
    const input = [...node.input];
    const outputGrid = this.gridAfter(clip ?? node);
    const grids: Grid[] = [];
    for (const place of operandsOf(node)) {
      const name = at(input, place);
      const isWeight = WEIGHTED.has(node.opType) && place === 1 && this.weights.has(name);
      const operand = isWeight
        ? await this.roundWeights(node, input, at(grids, 0), outputGrid)
        : await this.roundOperand(name);
      input[place] = operand.name;
      grids.push(operand.grid);
    }
    const bias = WEIGHTED.has(node.opType) && this.weights.get(input[2] ?? '');
    if (bias) input[2] = await this.roundBias(node, bias, at(grids, 0), at(grids, 1));

    const outputs = writesOf(clip ?? node);
    const exact = outputs.map((name) => `${name}/exact`);
    // A grid that starts at zero and ends within the limits does the clip by itself.
    const keepsClip = clip && format === 'xint8';
    edit.keep({ ...node, input, output: keepsClip ? node.output : exact });
    if (keepsClip) edit.keep({ ...clip, output: exact });
    const grid = MOVES.has(node.opType) ? at(grids, 0) : outputGrid;
    for (const [index, name] of outputs.entries())
      this.rounded.set(name, { grid, name: this.addPair(at(exact, index), name, grid) });
  }

  private gridAfter(node: NodeProto): Grid {
    const fixed = this.format === 'a16w8' && FIXED_GRIDS[node.opType];
    if (fixed) return fixed;
    if (node.opType === 'Softmax') return activationGrid(this.format, [0, 1]);
    const [least, most] = this.rangeOf(at(node.output, 0));
    const [bottom, top] = this.limitsOf(node) ?? [-Infinity, Infinity];
    return activationGrid(this.format, [Math.max(least, bottom), Math.min(most, top)]);
  }

  /** An operand that no rounded node has made: an input, a constant, or a float32 node's result. */
  private async roundOperand(name: string): Promise<{ grid: Grid; name: string }> {
    const known = this.rounded.get(name);
    if (known) return known;
    const grid = activationGrid(this.format, this.rangeOf(name));
    const weight = this.weights.get(name);
    const rounded = weight
      ? await this.addConstant(weight, await readWeight(this.blobs, weight), grid)
      : this.addPair(name, `${name}/rounded`, grid);
    this.rounded.set(name, { grid, name: rounded });
    return { grid, name: rounded };
  }

  private async roundWeights(
    node: NodeProto,
    [, name = '', biasName = '']: readonly string[],
    input: Grid,
    output: Grid,
  ): Promise<{ grid: Grid; name: string }> {
    const weight = this.weights.get(name) as TensorProto;
    const values = await readWeight(this.blobs, weight);
    const own = weightGrid(this.format, values);
    const [least, most] = this.ranges.get(biasName) ?? [0, 0];
    // The bias is counted in steps of the input's scale times this one, and must fit in 32 bits.
    const fitting = Math.max(-least, most) / 2 ** 30 / input.scale;
    const unshifted = output.scale / input.scale;
    const scale =
      this.format === 'xint8' && PRODUCTS.has(node.opType)
        ? Math.min(Math.max(own.scale, unshifted / 2 ** MOST_SHIFT), unshifted)
        : Math.max(own.scale, Math.fround(fitting));
    const grid = { ...own, scale };
    return { grid, name: await this.addConstant(weight, values, grid) };
  }

  private async roundBias(
    node: NodeProto,
    bias: TensorProto,
    input: Grid,
    weights: Grid,
  ): Promise<string> {
    const values = await readWeight(this.blobs, bias);
    await this.correctBias(node, values, weights);
    const step = Math.fround(input.scale * weights.scale);
    if (this.format !== 'xint8')
      return this.addConstant(bias, values, { dtype: 'int32', scale: step, zeroPoint: 0 });
    const own = weightGrid(this.format, values);
    return this.addConstant(bias, values, { ...own, scale: Math.max(own.scale, step) });
  }

  /** Rounded filters shift each channel's mean, by their errors times the means of what they read. The bias takes that back. */
  private async correctBias(node: NodeProto, bias: Float32Array, grid: Grid): Promise<void> {
    const [means, weight] = [this.means.get(node), this.weights.get(at(node.input, 1))];
    if (!means || !weight) return;
    const errors = roundingErrors(await readWeight(this.blobs, weight), grid);
    new Filters(node, shapeOf(weight), errors, bias).eachByInput((index, channel, row) => {
      bias[row] = at(bias, row) - at(errors, index) * at(means, channel);
    });
  }

  /** A weight that several nodes read on one grid is stored once. */
  private async addConstant(
    weight: TensorProto,
    values: Float32Array,
    grid: Grid,
  ): Promise<string> {
    const name = `${weight.name}/${grid.dtype}/${grid.scale}/${grid.zeroPoint}`;
    const rounded = `${name}/rounded`;
    if (this.edit.constants.has(name)) return rounded;
    const levels = {
      name,
      dtype: grid.dtype,
      shape: shapeOf(weight),
      data: levelsOf(values, grid),
    };
    this.edit.constants.set(name, await writeWeight(this.blobs, levels));
    return this.convert('DequantizeLinear', name, rounded, grid);
  }

  private addPair(exact: string, rounded: string, grid: Grid): string {
    const levels = this.convert('QuantizeLinear', exact, `${rounded}/levels`, grid);
    return this.convert('DequantizeLinear', levels, rounded, grid);
  }

  private convert(operator: string, input: string, output: string, grid: Grid): string {
    const { edit } = this;
    const numbers = [
      edit.constant('float32', grid.scale),
      edit.constant(grid.dtype, grid.zeroPoint),
    ];
    const node = makeNode(this.domain + operator, [input, ...numbers], [output]);
    // The node that made `output` before may be named after it.
    return edit.keep({ ...node, name: `${output}/${operator}` });
  }
}
