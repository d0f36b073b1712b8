import { TensorProto_DataType as Type, type GraphProto, type NodeProto } from 'onnx-buf';
import { FUNCTION_DOMAIN } from '../layers/functions.ts';
import { attributeNamed } from '../nodes.ts';
import { elementTypeOf } from '../ports.ts';

type TypeOf = (name: string) => number | undefined;

const names = (text: string): string[] => text.split(/\s+/);

/** Operators whose first output has the type of their first input. */
const KEEP_TYPE = new Set(
  names(`Abs Acos Acosh Add Asin Asinh Atan Atanh Attention AveragePool BatchNormalization BiasGelu
    CausalConvWithState GatedRMSNorm LinearAttention LinearAttentionGate MRotaryEmbedding
    Ceil Celu Clip Compress Concat Conv ConvTranspose Cos Cosh CumSum DepthToSpace Det Div Dropout
    DynamicQuantizeMatMul Einsum Elu Erf Exp Expand FastGelu Flatten Floor FusedConv FusedGemm
    FusedMatMul Gather GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalMaxPool GridSample
    GroupNormalization GroupQueryAttention GRU HardSigmoid HardSwish Hardmax Identity
    InstanceNormalization LayerNormalization LeakyRelu Log LogSoftmax LpNormalization LRN LSTM MatMul
    MatMulBnb4 MatMulNBits Max MaxPool Mean Min Mish Mod MoE Mul MultiHeadAttention Neg Pad Pow PRelu QMoE
    QLinearAdd QLinearAveragePool QLinearGlobalAveragePool QLinearMul QuickGelu Range
    Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize RMSNormalization RNN RoiAlign
    RotaryEmbedding Round ScatterElements ScatterND Selu Sigmoid Sign SimplifiedLayerNormalization Sin
    Sinh SkipLayerNormalization SkipSimplifiedLayerNormalization Slice Softmax Softplus Softsign
    SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh Tile TopK Transpose Trilu Unsqueeze Upsample`),
);

const FIXED_TYPE = new Map([
  ...names('ArgMax ArgMin NonMaxSuppression NonZero Shape Size').map(
    (op) => [op, Type.INT64] as const,
  ),
  ...names('And Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual Not Or Xor').map(
    (op) => [op, Type.BOOL] as const,
  ),
  ...names('ConvInteger MatMulInteger').map((op) => [op, Type.INT32] as const),
]);

/** Operators whose output has the type of another input than the first. */
const TYPE_OF_INPUT = new Map([
  ['CastLike', 1],
  ['DequantizeLinear', 1],
  ['GatherBlockQuantized', 2],
  ['MatMulIntegerToFloat', 2],
  ['OneHot', 2],
  ['QLinearConv', 7],
  ['QuantizeLinear', 2],
  ['Where', 1],
]);

/**
 * The element type of each tensor, as declared or as it follows from its operator. A stage must
 * declare the types of its inputs, and most exporters record none inside a graph. A tensor whose
 * type is not certain is left out, and no cut goes through it.
 */
export function elementTypes(graph: GraphProto, outer?: TypeOf): Map<string, number> {
  const types = new Map<string, number>();
  const typeOf: TypeOf = (name) => types.get(name) ?? outer?.(name);
  for (const { name, dataType } of graph.initializer) types.set(name, dataType);
  for (const value of [...graph.valueInfo, ...graph.input, ...graph.output]) {
    const type = elementTypeOf(value);
    if (type !== undefined) types.set(value.name, type);
  }
  for (const node of graph.node) {
    const typeOfOutput = outputTypes(node, typeOf);
    node.output.forEach((name, index) => {
      const type = types.get(name) ?? typeOfOutput(index);
      if (type !== undefined && name !== '') types.set(name, type);
    });
  }
  return types;
}

/** Returns a function, so that a node's subgraph is read only once, however many outputs it has. */
function outputTypes(node: NodeProto, typeOf: TypeOf): (index: number) => number | undefined {
  const { opType, domain } = node;
  if (domain === FUNCTION_DOMAIN) return () => Type.FLOAT;
  // A model's own function may share a name with any operator.
  if (!['', 'ai.onnx', 'com.microsoft'].includes(domain)) return () => undefined;
  const all = (type: number | undefined) => (): number | undefined => type;
  const stated = attributeNamed(node, 'output_dtype')?.i;
  if (stated) return all(typeNumbered(stated));
  const typeOfInput = (position: number): number | undefined => typeOf(node.input[position] ?? '');
  switch (opType) {
    case 'Cast':
      return all(typeNumbered(attributeNamed(node, 'to')?.i ?? 0n));
    case 'Constant':
      return all(attributeNamed(node, 'value')?.t?.dataType);
    case 'ConstantOfShape':
      return all(attributeNamed(node, 'value')?.t?.dataType ?? Type.FLOAT);
    case 'DynamicQuantizeLinear':
      return (index) => (index === 1 ? Type.FLOAT : Type.UINT8);
    case 'If': {
      const branch = attributeNamed(node, 'then_branch')?.g;
      const inner = branch && elementTypes(branch, typeOf);
      return (index) => inner?.get(branch?.output[index]?.name ?? '');
    }
    case 'Loop':
    case 'Scan': {
      // A loop's body has its condition as its first output.
      const results = attributeNamed(node, 'body')?.g?.output.slice(opType === 'Loop' ? 1 : 0);
      return (index) =>
        (opType === 'Loop' ? typeOfInput(index + 2) : undefined) ??
        (results?.[index] && elementTypeOf(results[index]));
    }
    default:
      return (index) => {
        const isResidualSum = opType.startsWith('Skip') && index === 3;
        if (index > 0 && opType !== 'Split' && !isResidualSum) return undefined;
        const source = KEEP_TYPE.has(opType) ? 0 : TYPE_OF_INPUT.get(opType);
        return source === undefined ? FIXED_TYPE.get(opType) : typeOfInput(source);
      };
  }
}

/** A declaration holds its type as an int32. */
function typeNumbered(value: bigint): number | undefined {
  return value > 0n && value < 2n ** 31n ? Number(value) : undefined;
}
