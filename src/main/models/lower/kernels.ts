// Puts our own CPU kernels (native/) in place of the runtime's operators. A node is replaced only if its
// attributes and weights fit each other exactly. Any other node is left for the runtime to run or refuse.
import { create } from '@bufbuild/protobuf';
import { OperatorSetIdProtoSchema, type ModelProto } from 'onnx-buf';
import type { DecoderLayout } from '../../../shared/decoder/layout.ts';
import { KERNEL_DOMAIN, KERNEL_PREFIX } from '../../../shared/kernels.ts';
import { nodesIn, subgraphsOf } from '../../../shared/onnx/walk.ts';
import { graphOf } from '../ports.ts';
import { packSteps, pageAttention } from './kernel-attention.ts';
import { fuseLinears } from './kernel-linears.ts';

export interface Lowered {
  readonly model: ModelProto;
  readonly layout: DecoderLayout | undefined;
}

/** Undefined unless the model has a quantised matrix that our kernels serve. */
export function withKernels(model: ModelProto, layout?: DecoderLayout): Lowered | undefined {
  const fused = usesOurNames(model) ? undefined : fuseLinears(model, layout !== undefined);
  if (!fused) return undefined;
  const ours = create(OperatorSetIdProtoSchema, { domain: KERNEL_DOMAIN, version: 1n });
  const imported = { ...fused, opsetImport: [...fused.opsetImport, ours] };
  const paged = layout && pageAttention(imported, layout);
  return paged ? packSteps(paged.model, paged.layout) : { model: imported, layout };
}

/** Such a graph could call our operators as it likes, or read the cache, which holds others' texts too. */
function usesOurNames(model: ModelProto): boolean {
  const nodes = nodesIn(model);
  const graphs = [graphOf(model), ...nodes.flatMap(subgraphsOf)];
  const isOurs = (name: string): boolean => name.startsWith(KERNEL_PREFIX);
  return (
    [model.functions, model.opsetImport, nodes]
      .flat()
      .some(({ domain }) => domain === KERNEL_DOMAIN) ||
    nodes.some(({ input, output }) => input.some(isOurs) || output.some(isOurs)) ||
    graphs.some(({ input, output, initializer }) =>
      [input, output, initializer].flat().some(({ name }) => isOurs(name)),
    )
  );
}
