// This folder is called from sources/qdq.ts. This file makes the float32 graph that is then measured and
// rounded: it computes what the stored one does, in operators that NPUs take as integers.
import { create } from '@bufbuild/protobuf';
import {
  OperatorSetIdProtoSchema,
  TensorProtoSchema,
  type ModelProto,
  type TensorProto,
} from 'onnx-buf';
import { at } from '../../../shared/lists.ts';
import { nodesIn } from '../../../shared/onnx/walk.ts';
import { bytesOf, DTYPES } from '../../../shared/tensor.ts';
import type { Blobs } from '../blobs.ts';
import { Flow } from '../cut/flow.ts';
import { FUNCTION_DOMAIN } from '../layers/functions.ts';
import { constantsOf, Edit, withEdit } from '../lower/edit.ts';
import { FUSED_OPERATORS, plainOperators } from '../lower/operators.ts';
import { attributeNamed } from '../nodes.ts';
import { graphOf } from '../ports.ts';
import { decodeModel, encodeModel } from '../serialization.ts';
import { prepareConvolutions } from './convolutions.ts';
import { fuseGelus, fuseLayerNorms } from './fusions.ts';
import { floatWeightsOf, readWeight, shapeOf, writeWeight } from './weights.ts';

const ROUNDED_OPERATORS = /Quantize|Integer|NBits|^QLinear|^EPContext$/;
const WEIGHTED_OPERATORS = /^(Conv|ConvTranspose|Gemm|MatMul|FusedMatMul)$/;

/** Whether it multiplies by float32 weights, and has none that are rounded already. */
export function canQuantize(model: ModelProto): boolean {
  const graph = graphOf(model);
  const [flow, constants] = [new Flow(graph), constantsOf(graph)];
  const isWeight = (name: string): boolean => {
    const moved = flow.producerOf(name, 'Transpose') ?? flow.producerOf(name, 'Identity');
    return constants.get(moved?.input[0] ?? name)?.dataType === DTYPES.float32.onnx;
  };
  return (
    graph.node.some(
      ({ opType, input }) => WEIGHTED_OPERATORS.test(opType) && input.some(isWeight),
    ) &&
    !nodesIn(model).some(
      ({ opType, domain }) => ROUNDED_OPERATORS.test(opType) || domain === FUNCTION_DOMAIN,
    )
  );
}

/** `fed` are the inputs that it gets. Any other that has a default becomes that weight. */
export async function prepare(
  stored: ModelProto,
  fed: readonly string[],
  blobs: Blobs,
): Promise<ModelProto> {
  const graph = graphOf(stored);
  const hasOwnDomain = stored.opsetImport.some(({ domain }) => domain === 'com.microsoft');
  const ownDomain = create(OperatorSetIdProtoSchema, { domain: 'com.microsoft', version: 1n });
  const model = {
    ...stored,
    // Before IR 4 a weight had to be an input too.
    irVersion: stored.irVersion < 4n ? 4n : stored.irVersion,
    opsetImport: hasOwnDomain ? stored.opsetImport : [...stored.opsetImport, ownDomain],
    graph: { ...graph, input: graph.input.filter(({ name }) => fed.includes(name)) },
  };
  const plain = await foldWeights(plainOperators(model, FUSED_OPERATORS), blobs);
  return reread(await prepareConvolutions(fuseGelus(fuseLayerNorms(plain)), blobs));
}

/** A node that a pass has copied lacks the defaults of its unset fields, such as its domain. */
export async function reread(model: ModelProto): Promise<ModelProto> {
  return decodeModel(await encodeModel(model));
}

/** Makes an initializer of each float32 `Constant`, and of each weight that is only renamed or transposed. */
async function foldWeights(model: ModelProto, blobs: Blobs): Promise<ModelProto> {
  const graph = graphOf(model);
  const weights = floatWeightsOf(graph);
  const outputs = new Set(graph.output.map(({ name }) => name));
  const edit = new Edit();
  for (const node of graph.node) {
    const [name = ''] = node.output;
    const source = weights.get(node.input[0] ?? '');
    const order = attributeNamed(node, 'perm')?.ints.join() ?? '1,0';
    let folded: TensorProto | undefined;
    if (node.opType === 'Constant') folded = attributeNamed(node, 'value')?.t;
    else if (node.opType === 'Identity') folded = source;
    else if (node.opType === 'Transpose' && source?.dims.length === 2 && order === '1,0')
      folded = await transposed(source, blobs);
    if (folded?.dataType !== DTYPES.float32.onnx || outputs.has(name)) {
      edit.keep(node);
      continue;
    }
    const weight = Object.assign(create(TensorProtoSchema), folded, { name });
    weights.set(name, weight);
    edit.constants.set(name, weight);
  }
  return withEdit(model, edit);
}

async function transposed(matrix: TensorProto, blobs: Blobs): Promise<TensorProto> {
  const [rows = 0, columns = 0] = shapeOf(matrix);
  const values = await readWeight(blobs, matrix);
  const moved = values.map((_, index) =>
    at(values, (index % rows) * columns + Math.floor(index / rows)),
  );
  const data = bytesOf(moved);
  return writeWeight(blobs, { name: '', dtype: 'float32', shape: [columns, rows], data });
}
