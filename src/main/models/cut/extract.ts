import type { GraphProto, ModelProto, NodeProto, ValueInfoProto } from 'onnx-buf';
import { withCalledFunctions } from '../layers/functions.ts';
import { declare, elementTypeOf, graphOf, infoOf } from '../ports.ts';
import { elementTypes } from './element-types.ts';
import { Flow, writesOf } from './flow.ts';

/** Why a graph can't be cut. It then runs whole, and its notes give this reason. */
export class Uncuttable extends Error {}

/**
 * Makes a model of each group of nodes. A node in no group is copied into every model that needs
 * it. A tensor that passes between two groups becomes an output of the first and an input of the second.
 */
export function extractBlocks(
  model: ModelProto,
  groups: readonly (readonly NodeProto[])[],
): ModelProto[] {
  const graph = graphOf(model);
  const flow = new Flow(graph);
  const groupOf = new Map(
    groups.flatMap((nodes, index) => nodes.map((node) => [node, index] as const)),
  );
  const stored = new Map(graph.initializer.map((tensor) => [tensor.name, tensor]));
  // A weight that is an input too is a default, which a request may replace.
  const replaceable = new Set(model.irVersion < 4n ? [] : graph.input.map(({ name }) => name));
  const graphOutputs = graph.output.map(({ name }) => name);

  const contents = groups.map((group, index) => {
    const isHere = (name: string): boolean => {
      const producer = flow.producerOf(name);
      return producer !== undefined && (groupOf.get(producer) ?? index) === index;
    };
    const nodes = flow.ancestors(group.flatMap(writesOf), (node) =>
      flow.readsOf(node).filter(isHere),
    );
    const needed = new Set(
      nodes.flatMap((node) => flow.readsOf(node)).filter((name) => !isHere(name)),
    );
    return { group, nodes, needed: [...needed] };
  });

  const wanted = new Set([...contents.flatMap(({ needed }) => needed), ...graphOutputs]);
  const declarationOf = declarations(graph);
  return contents.map(({ group, nodes, needed }) => {
    const inputs = needed.filter((name) => !stored.has(name) || replaceable.has(name));
    const outputs = group.flatMap(writesOf).filter((name) => wanted.has(name));
    const inner = new Set(nodes.flatMap(writesOf));
    for (const name of outputs) inner.delete(name);
    const block: GraphProto = {
      ...graph,
      node: nodes,
      initializer: needed.flatMap((name) => stored.get(name) ?? []),
      input: inputs.map((name) =>
        flow.producerOf(name) ? withoutSizes(declarationOf(name)) : declarationOf(name),
      ),
      output: outputs.map(declarationOf),
      valueInfo: graph.valueInfo.filter(({ name }) => inner.has(name)),
    };
    // Before IR 4 a weight had to be an input too.
    const irVersion = model.irVersion < 4n ? 4n : model.irVersion;
    return withCalledFunctions({ ...model, irVersion, graph: block });
  });
}

/** Exporters leave wrong sizes inside graphs. The runtime tolerates them there, but not at an input. */
function withoutSizes(value: ValueInfoProto): ValueInfoProto {
  const shape = infoOf(value).shape?.map((size) => (typeof size === 'number' ? null : size));
  return declare(value.name, elementTypeOf(value) ?? 0, shape ?? null);
}

function declarations(graph: GraphProto): (name: string) => ValueInfoProto {
  const types = elementTypes(graph);
  const typed = [...graph.valueInfo, ...graph.output, ...graph.input].filter(elementTypeOf);
  const declared = new Map(typed.map((value) => [value.name, value]));
  return (name) => {
    const type = types.get(name);
    if (type === undefined) throw new Uncuttable(`the type of the tensor "${name}" is unknown`);
    return declared.get(name) ?? declare(name, type, null);
  };
}
