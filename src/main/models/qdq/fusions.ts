// Older exports spell a layer norm and a GELU out in several nodes. Each of those would be rounded by
// itself, and the squares inside a norm don't survive that. These passes make one node of each.
import type { ModelProto, NodeProto } from 'onnx-buf';
import { Flow } from '../cut/flow.ts';
import { constantsOf, numbersIn, replaceNodes, scalarIn } from '../lower/edit.ts';
import { attributeNamed, makeNode } from '../nodes.ts';
import { graphOf } from '../ports.ts';

/** The two inputs of a sum or a product, in both orders. */
function operandsOf(node: NodeProto | undefined): [string, string][] {
  const [first, second] = node?.input ?? [];
  return first && second
    ? [
        [first, second],
        [second, first],
      ]
    : [];
}

export function fuseLayerNorms(model: ModelProto): ModelProto {
  const flow = new Flow(graphOf(model));
  const constants = constantsOf(graphOf(model));
  const isVector = (name: string): boolean => constants.get(name)?.dims.length === 1;
  /** The tensor of whose last axis `name` is the mean. */
  const averaged = (name: string | undefined): string | undefined => {
    const mean = flow.producerOf(name, 'ReduceMean');
    if (!mean || attributeNamed(mean, 'keepdims')?.i === 0n) return undefined;
    const axes =
      attributeNamed(mean, 'axes')?.ints ?? numbersIn(constants.get(mean.input[1] ?? ''));
    return axes?.join() === '-1' ? mean.input[0] : undefined;
  };
  const standardized = (name: string): { input: string; epsilon: number } | undefined => {
    const [centred, deviation] = flow.producerOf(name, 'Div')?.input ?? [];
    const [input, mean] = flow.producerOf(centred, 'Sub')?.input ?? [];
    const sum = flow.producerOf(flow.producerOf(deviation, 'Sqrt')?.input[0], 'Add');
    const [base, power = ''] = flow.producerOf(averaged(sum?.input[0]), 'Pow')?.input ?? [];
    const epsilon = scalarIn(constants.get(sum?.input[1] ?? ''));
    const isNorm =
      averaged(mean) === input && base === centred && scalarIn(constants.get(power)) === 2;
    return input && isNorm && epsilon !== undefined ? { input, epsilon } : undefined;
  };
  return replaceNodes(model, (node, edit) => {
    for (const [scaled, bias] of node.opType === 'Add' ? operandsOf(node) : []) {
      for (const [normed, weight] of operandsOf(flow.producerOf(scaled, 'Mul'))) {
        const norm = isVector(bias) && isVector(weight) && standardized(normed);
        if (!norm || constants.get(weight)?.dims[0] !== constants.get(bias)?.dims[0]) continue;
        const attributes = { axis: -1n, epsilon: norm.epsilon };
        // The runtime has this operator in every operator set.
        edit.keep(
          makeNode('LayerNormalization', [norm.input, weight, bias], node.output, attributes),
        );
        return true;
      }
    }
    return false;
  });
}

/** x · (1 + erf(x / √2)) / 2, with the factors in any order. */
export function fuseGelus(model: ModelProto): ModelProto {
  const flow = new Flow(graphOf(model));
  const constants = constantsOf(graphOf(model));
  const isNear = (name: string | undefined, value: number): boolean =>
    Math.abs((scalarIn(constants.get(name ?? '')) ?? Infinity) - value) < 1e-6;
  const isGateOf = (name: string, x: string): boolean =>
    operandsOf(flow.producerOf(name, 'Add')).some(([erf, one]) => {
      const scaling = flow.producerOf(flow.producerOf(erf, 'Erf')?.input[0]);
      const factor = { Div: Math.SQRT2, Mul: Math.SQRT1_2 }[scaling?.opType ?? ''];
      return isNear(one, 1) && scaling?.input[0] === x && isNear(scaling.input[1], factor ?? NaN);
    });
  return replaceNodes(model, (node, edit) => {
    for (const [product, third] of node.opType === 'Mul' ? operandsOf(node) : []) {
      const factors = [...(flow.producerOf(product, 'Mul')?.input ?? []), third];
      const x = factors.find((one) => factors.some((gate) => isGateOf(gate, one)));
      if (x === undefined || !factors.some((one) => isNear(one, 0.5))) continue;
      edit.keep(makeNode('com.microsoft:Gelu', [x], node.output));
      return true;
    }
    return false;
  });
}
