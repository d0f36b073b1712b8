import { create } from '@bufbuild/protobuf';
import {
  NodeProtoSchema,
  TensorProto_DataLocation,
  type GraphProto,
  type ModelProto,
  type NodeProto,
  type SparseTensorProto,
  type TensorProto,
} from 'onnx-buf';

export function subgraphsOf(node: NodeProto): GraphProto[] {
  return node.attribute.flatMap(({ g, graphs }) => (g ? [g, ...graphs] : graphs));
}

function withNested(nodes: readonly NodeProto[]): NodeProto[] {
  return nodes.flatMap((node) => [node, ...subgraphsOf(node).flatMap((g) => withNested(g.node))]);
}

/** Every node of a model: those of subgraphs and functions too. */
export function nodesIn(model: ModelProto): NodeProto[] {
  // A function's default attributes can hold graphs and tensors, just as a node's can.
  const defaults = model.functions.map(({ attributeProto: attribute }) =>
    create(NodeProtoSchema, { opType: 'Identity', attribute }),
  );
  const functionNodes = model.functions.flatMap(({ node }) => node);
  return withNested([...(model.graph?.node ?? []), ...functionNodes, ...defaults]);
}

/** Every stored tensor of a model, wherever it is nested. */
export function tensorsIn(model: ModelProto): TensorProto[] {
  const nodes = nodesIn(model);
  const graphs = [...(model.graph ? [model.graph] : []), ...nodes.flatMap(subgraphsOf)];
  const attributes = nodes.flatMap(({ attribute }) => attribute);
  const sparse: (SparseTensorProto | undefined)[] = [
    ...graphs.flatMap(({ sparseInitializer }) => sparseInitializer),
    ...attributes.flatMap(({ sparseTensor, sparseTensors }) => [sparseTensor, ...sparseTensors]),
  ];
  return [
    ...graphs.flatMap(({ initializer }) => initializer),
    ...attributes.flatMap(({ t, tensors }) => [t, ...tensors]),
    ...sparse.flatMap((tensor) => [tensor?.values, tensor?.indices]),
  ].filter((tensor) => tensor !== undefined);
}

/** Whether a vendor's compiler has replaced parts of a graph with its own code. */
export function isPrecompiled(model: ModelProto): boolean {
  return nodesIn(model).some(({ opType }) => opType === 'EPContext');
}

export interface ExternalData {
  readonly location: string;
  readonly offset: number;
  readonly length: number | undefined;
}

export function externalDataOf(tensor: TensorProto): ExternalData | undefined {
  if (tensor.dataLocation !== TensorProto_DataLocation.EXTERNAL) return undefined;
  // Of a repeated key the runtime takes the last.
  const entries = new Map(tensor.externalData.map(({ key, value }) => [key, value]));
  const length = entries.get('length');
  return {
    location: entries.get('location') ?? '',
    offset: Number(entries.get('offset') ?? 0),
    length: length ? Number(length) : undefined,
  };
}

/** The fields of a tensor whose bytes lie in a file. */
export function externalFields(
  location: string,
  offset: number,
  length: number,
): Pick<TensorProto, 'dataLocation' | 'externalData'> {
  return {
    dataLocation: TensorProto_DataLocation.EXTERNAL,
    externalData: Object.entries({ location, offset, length }).map(([key, value]) => ({
      $typeName: 'onnx.StringStringEntryProto',
      key,
      value: String(value),
    })),
  };
}
