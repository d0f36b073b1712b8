// Exporters shape a decoder in several ways. These passes give it the one form that the rest of
// Stagecoach knows: a single graph from tokens to logits, with one position for each token.
import type { GraphProto, ModelProto, NodeProto } from 'onnx-buf';
import { uniqueBy } from '../../../shared/lists.ts';
import { tensorOf } from '../../../shared/tensor-values.ts';
import { DTYPES } from '../../../shared/tensor.ts';
import { attributeNamed, inlineTensor, makeNode, renameTensors } from '../nodes.ts';
import { declare, elementTypeOf, graphOf, infoOf } from '../ports.ts';
import { fixedSizes, TEXT_POSITIONS, Undrivable } from './decoder-ports.ts';

const SWITCH = 'use_cache_branch';

/** How many of a graph's operators are of the kinds that make a causal mask. */
function maskOperators(graph: GraphProto | undefined): number {
  return graph?.node.filter(({ opType }) => /^(Trilu|Less|Greater)/.test(opType)).length ?? 0;
}

/**
 * Optimum's merged decoder is an `If` between a branch for the prompt and a branch that takes a past.
 * Given an empty past, the second branch can read a prompt too. So it becomes the whole graph, and
 * that can be cut.
 *
 * That branch was traced on one token, and older versions of transformers then left out the causal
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

/**
 * The decoder of a model that also sees pictures takes embeddings, which a graph of its own makes from
 * the tokens. This puts that graph in front. Its inputs for pictures and sounds are given no rows.
 */
export function joinEmbedding(
  decoder: ModelProto,
  embedding: ModelProto,
  tokens: string,
): ModelProto {
  // Both graphs may use a name, each for a different tensor.
  const own = (name: string): string =>
    name === '' || name === tokens ? name : `embedding/${name}`;
  const front = renamed(graphOf(embedding), own);
  const back = graphOf(decoder);
  const stored = new Set(front.initializer.map(({ name }) => name));
  const empty = front.input
    .map(infoOf)
    .filter(({ name }) => name !== tokens && !stored.has(name))
    .map(({ name, dtype, shape }) => {
      const sizes = fixedSizes(shape, 1);
      if (dtype && sizes) return inlineTensor(tensorOf(name, dtype, [0, ...sizes], []));
      throw new Undrivable(`Stagecoach can't supply the input "${name}"`);
    });
  const made = new Map(front.output.map((value) => [value.name, elementTypeOf(value)]));
  const joined = back.input.filter(({ name }) => name !== tokens && made.has(own(name)));
  const links = joined.map((value) => {
    const to = elementTypeOf(value) ?? 0;
    return made.get(own(value.name)) === to
      ? makeNode('Identity', [own(value.name)], [value.name])
      : makeNode('Cast', [own(value.name)], [value.name], { to: BigInt(to) });
  });
  const graph: GraphProto = {
    ...back,
    node: [...front.node, ...links, ...back.node],
    initializer: [...front.initializer, ...empty, ...back.initializer],
    valueInfo: [...front.valueInfo, ...front.output, ...joined, ...back.valueInfo],
    input: [
      ...front.input.filter(({ name }) => name === tokens),
      ...back.input.filter((value) => value.name !== tokens && !joined.includes(value)),
    ],
  };
  const opsets = [...decoder.opsetImport, ...embedding.opsetImport];
  return {
    ...decoder,
    irVersion: decoder.irVersion > embedding.irVersion ? decoder.irVersion : embedding.irVersion,
    opsetImport: uniqueBy(opsets, ({ domain }) => domain),
    graph,
  };
}

function renamed(graph: GraphProto, rename: (name: string) => string): GraphProto {
  const all = <Named extends { name: string }>(list: readonly Named[]): Named[] =>
    list.map((item) => ({ ...item, name: rename(item.name) }));
  return {
    ...graph,
    node: all(graph.node).map((node) => ({
      ...renameTensors(node, rename),
      attribute: node.attribute.map((item) => ({ ...item, g: item.g && renamed(item.g, rename) })),
    })),
    initializer: all(graph.initializer),
    valueInfo: all(graph.valueInfo),
    input: all(graph.input),
    output: all(graph.output),
  };
}

/**
 * Qwen's models that see pictures take three positions for each token: time, row and column. In a text
 * the three are equal, so the graph gets an input with one position, and repeats that itself.
 */
export function withTextPositions(model: ModelProto, name: string): ModelProto {
  const graph = graphOf(model);
  const positions = graph.input.find((value) => value.name === name);
  const [count, ...shape] = (positions && infoOf(positions).shape) ?? [];
  if (!positions || shape.length !== 2) return model;
  const repeats = tensorOf(
    `${name}/repeats`,
    'int64',
    [3],
    [typeof count === 'number' ? count : 3, 1, 1],
  );
  // With equal positions it is the usual operator, which every provider and every pass knows.
  const simplified = (node: NodeProto): NodeProto => {
    const isScaled = (attributeNamed(node, 'scale')?.f ?? 1) !== 1;
    if (node.opType !== 'MRotaryEmbedding' || node.input[1] !== name || isScaled) return node;
    const attribute = node.attribute.filter((item) => !item.name.startsWith('mrope_'));
    return {
      ...node,
      opType: 'RotaryEmbedding',
      input: node.input.with(1, TEXT_POSITIONS),
      attribute,
    };
  };
  const single = declare(TEXT_POSITIONS, elementTypeOf(positions) ?? DTYPES.int64.onnx, shape);
  return {
    ...model,
    graph: {
      ...graph,
      node: [
        makeNode('Expand', [TEXT_POSITIONS, repeats.name], [name]),
        ...graph.node.map(simplified),
      ],
      initializer: [...graph.initializer, inlineTensor(repeats)],
      input: graph.input.map((value) => (value === positions ? single : value)),
    },
  };
}
