import { apply, reshape, type Value } from './graph.ts';

export interface Norm {
  readonly epsilon: number;
  /** Whether it multiplies by `1 + weight`. Import adds the 1 to the weight, before any balancing. */
  readonly isZeroCentered?: boolean;
}

function weightOf(x: Value, name: string, { isZeroCentered }: Norm): string {
  const transform = isZeroCentered ? (weight: number): number => 1 + weight : undefined;
  return x.graph.parameter(`${name}.weight`, { shape: [x.width], transform });
}

export function normalize(x: Value, weight: string, epsilon: number, name: string): Value {
  return apply('SimplifiedLayerNormalization', x, [weight], name, { axis: -1n, epsilon });
}

export function rmsNorm(x: Value, name: string, norm: Norm): Value {
  const weight = weightOf(x, name, norm);
  return { ...normalize(x, weight, norm.epsilon, x.graph.scoped(name)), scaledBy: [weight] };
}

/** An RMS norm that has no weight in the checkpoint. */
export function plainNorm(x: Value, epsilon: number): Value {
  const ones = x.graph.constant(`${x.name}/ones`, 'float32', new Array<number>(x.width).fill(1));
  return normalize(x, ones, epsilon, `${x.name}/plain_norm`);
}

/** The residual stream `x + branch` and its RMS norm, from one fused operator. */
export function addAndNorm(x: Value, branch: Value, name: string, norm: Norm): [Value, Value] {
  const { graph, width } = x;
  const weight = weightOf(x, name, norm);
  const sum = { graph, width, name: graph.scoped('residual') };
  const normed = { graph, width, name: graph.scoped('mlp_input'), scaledBy: [weight] };
  graph.node(
    'com.microsoft:SkipSimplifiedLayerNormalization',
    [x.name, branch.name, weight],
    [normed.name, '', '', sum.name],
    { epsilon: norm.epsilon },
  );
  return [sum, normed];
}

/** Applies a norm to each head of `x` on its own. */
export function eachHead(x: Value, headSize: number, norm: (heads: Value) => Value): Value {
  const heads = reshape(x, [x.width / headSize, headSize], `${x.name}/heads`);
  return reshape(norm(heads), [x.width], `${x.name}/normed`);
}

/** The RMS norm of each head. All heads share its weight. */
export function headNorm(x: Value, name: string, headSize: number, norm: Norm): Value {
  return eachHead(x, headSize, (heads) => rmsNorm(heads, name, norm));
}
