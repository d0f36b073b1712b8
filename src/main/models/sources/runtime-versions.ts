// The onnx package stamps its own newest versions on a graph that uses nothing new, and it is
// usually ahead of the runtime. Such a graph gets the runtime's versions; any other is refused here,
// where the cause can be named, and not at its first load.
import type { ModelProto, NodeProto, OperatorSetIdProto } from 'onnx-buf';
import { StagecoachError } from '../../../shared/errors.ts';
import { nodesIn, tensorsIn } from '../../../shared/onnx/walk.ts';

/** The newest that ONNX Runtime loads. test/runtime-versions.test.ts fails when it moves on. */
export const RUNTIME = { irVersion: 13n, opsets: { '': 26n, 'ai.onnx.ml': 5n } } as const;
/** The IR versions since have only added element types after this one. */
const LAST_ELEMENT_TYPE = 26;

/**
 * For each later operator set, the operators that it adds or gives another meaning, and as
 * `OPERATOR.ATTRIBUTE` the attributes that it adds. The rest of its changes admit more types or
 * ranks, and the runtime refuses a graph that uses those.
 */
const NEW_IN_OPSET = new Map([
  [27n, ['CausalConvWithState', 'LinearAttention', 'Range.stash_type']],
  [28n, ['SpaceToDepth.mode', 'SwiGLU']],
  [
    29n,
    [
      ...['DequantizePacked', 'Expm1', 'GeGLU', 'GroupedMatMul', 'HammingWindow', 'Log1p'],
      ...['LogCumSumExp', 'MeanVarianceNormalization.epsilon', 'Pack', 'Unpack'],
    ],
  ],
]);

const domainOf = ({ domain }: { domain: string }): string => (domain === 'ai.onnx' ? '' : domain);

function tooNew(graphName: string, what: string): StagecoachError {
  return new StagecoachError(
    'architecture_unsupported',
    `"${graphName}" uses ${what}, which is newer than this Stagecoach's ONNX Runtime.`,
    `Export it with operator set ${RUNTIME.opsets['']} or an older one.`,
  );
}

function lowerOpset(opset: OperatorSetIdProto, nodes: NodeProto[], graphName: string): void {
  const domain = domainOf(opset);
  if ((domain !== '' && domain !== 'ai.onnx.ml') || opset.version <= RUNTIME.opsets[domain]) return;
  const used = nodes.filter((node) => domainOf(node) === domain);
  if (used.length > 0 && (domain !== '' || !NEW_IN_OPSET.has(opset.version)))
    throw tooNew(graphName, `operator set ${opset.version} of ${domain || 'ONNX'}`);
  const added = [...NEW_IN_OPSET].flatMap(([since, names]) =>
    since <= opset.version ? names : [],
  );
  const tooRecent = used
    .flatMap(({ opType, attribute }) => [
      opType,
      ...attribute.map(({ name }) => `${opType}.${name}`),
    ])
    .find((name) => added.includes(name));
  if (tooRecent !== undefined)
    throw tooNew(graphName, `${tooRecent} of operator set ${opset.version}`);
  opset.version = RUNTIME.opsets[domain];
}

/** Lowers a model's versions to the runtime's, in place, or throws if that would change it. */
export function fitRuntimeVersions(model: ModelProto, graphName: string): void {
  const nodes = nodesIn(model);
  for (const opset of [model, ...model.functions].flatMap(({ opsetImport }) => opsetImport))
    lowerOpset(opset, nodes, graphName);
  if (model.irVersion <= RUNTIME.irVersion) return;
  const weight = tensorsIn(model).find(({ dataType }) => dataType > LAST_ELEMENT_TYPE);
  if (weight)
    throw tooNew(graphName, `element type ${weight.dataType} for the weight "${weight.name}"`);
  model.irVersion = RUNTIME.irVersion;
}
