import type { GraphProto, ModelProto, NodeProto } from 'onnx-buf';
import { attributeNamed, makeNode } from '../nodes.ts';
import { graphOf } from '../ports.ts';

const SWITCH = 'use_cache_branch';

/** The operators that a causal mask is made with. */
function maskOperators(graph: GraphProto | undefined): number {
  return graph?.node.filter(({ opType }) => /^(Trilu|Less|Greater)/.test(opType)).length ?? 0;
}

/**
 * Optimum's merged decoder is an `If` between a graph for the prompt and one with a past. The
 * second serves for both, given an empty past, so it becomes the whole graph, which can be cut.
 *
 * That graph was traced on one token, and older versions of transformers then left out the causal
 * mask. Such a graph is wrong on any longer step.
 */
export function unmergeDecoder(model: ModelProto): { model: ModelProto; takesOneToken: boolean } {
  const graph = graphOf(model);
  const initializer = [...graph.initializer];
  let takesOneToken = false;
  const node = graph.node.flatMap((outer): NodeProto | NodeProto[] => {
    const branch =
      outer.opType === 'If' && outer.input[0] === SWITCH
        ? attributeNamed(outer, 'then_branch')?.g
        : undefined;
    if (!branch) return outer;
    takesOneToken ||=
      maskOperators(branch) < maskOperators(attributeNamed(outer, 'else_branch')?.g);
    for (const tensor of branch.initializer) initializer.push(tensor);
    const renames = branch.output.flatMap(({ name }, index) => {
      const outerName = outer.output[index] ?? name;
      return outerName === name ? [] : makeNode('Identity', [name], [outerName]);
    });
    return [...branch.node, ...renames];
  });
  const isStillRead = node.some(({ input }) => input.includes(SWITCH));
  const input = graph.input.filter(({ name }) => name !== SWITCH || isStillRead);
  return { model: { ...model, graph: { ...graph, node, initializer, input } }, takesOneToken };
}
