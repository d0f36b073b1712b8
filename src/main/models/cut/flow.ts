import type { GraphProto, NodeProto } from 'onnx-buf';
import { subgraphsOf } from '../../../shared/onnx/walk.ts';

/** The tensors that a node reads, with those that its subgraphs take from outside. */
export function readsOf(node: NodeProto): string[] {
  const captured = subgraphsOf(node).flatMap((graph) => {
    const own = new Set([
      ...[...graph.input, ...graph.initializer].map(({ name }) => name),
      ...graph.node.flatMap(({ output }) => output),
    ]);
    const read = [...graph.node.flatMap(readsOf), ...graph.output.map(({ name }) => name)];
    return read.filter((name) => !own.has(name));
  });
  return [...new Set([...node.input, ...captured])].filter((name) => name !== '');
}

export function writesOf(node: NodeProto): string[] {
  return node.output.filter((name) => name !== '');
}

/** Which node makes, and which nodes read, each tensor of a graph. */
export class Flow {
  private readonly producers = new Map<string, NodeProto>();
  private readonly readers = new Map<string, NodeProto[]>();
  private readonly reads = new Map<NodeProto, string[]>();

  constructor(readonly graph: GraphProto) {
    for (const node of graph.node) {
      for (const name of writesOf(node)) this.producers.set(name, node);
      this.reads.set(node, readsOf(node));
      for (const name of this.readsOf(node)) {
        const readers = this.readers.get(name) ?? [];
        readers.push(node);
        this.readers.set(name, readers);
      }
    }
  }

  /** With `opType`, only a producer of that kind counts. */
  producerOf(name = '', opType?: string): NodeProto | undefined {
    const node = this.producers.get(name);
    return opType === undefined || node?.opType === opType ? node : undefined;
  }

  readersOf(name: string): readonly NodeProto[] {
    return this.readers.get(name) ?? [];
  }

  readsOf(node: NodeProto): readonly string[] {
    return this.reads.get(node) ?? [];
  }

  /**
   * The nodes that `names` depend on, in an order that can run, each as late as it can be.
   * `follow` says which of a node's reads to trace, and in which order.
   */
  ancestors(
    names: readonly string[],
    follow: (node: NodeProto) => readonly string[] = (node) => this.readsOf(node),
  ): NodeProto[] {
    const order: NodeProto[] = [];
    const seen = new Set<NodeProto>();
    // Recursion would overflow the call stack in a deep network.
    const stack: (string | NodeProto)[] = names.toReversed();
    for (let next = stack.pop(); next !== undefined; next = stack.pop()) {
      if (typeof next !== 'string') {
        order.push(next);
        continue;
      }
      const node = this.producerOf(next);
      if (!node || seen.has(node)) continue;
      seen.add(node);
      stack.push(node);
      for (const name of follow(node).toReversed()) stack.push(name);
    }
    return order;
  }

  /** For each tensor that `nodes` read, the last of them that does. */
  lastReaders(nodes: readonly NodeProto[]): Map<string, NodeProto> {
    return new Map(
      nodes.flatMap((node) => this.readsOf(node).map((name) => [name, node] as const)),
    );
  }

  /** The tensors that depend on `names`, themselves included, through nodes that `passes`. */
  descendants(
    names: readonly string[],
    passes: (node: NodeProto) => boolean = () => true,
  ): Set<string> {
    const reached = new Set(names);
    const seen = new Set<NodeProto>();
    for (const name of reached) {
      for (const node of this.readersOf(name)) {
        if (seen.has(node)) continue;
        seen.add(node);
        if (passes(node)) for (const written of writesOf(node)) reached.add(written);
      }
    }
    return reached;
  }
}
