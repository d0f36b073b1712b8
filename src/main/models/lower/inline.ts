// The runtime would put a function's body in the place of its call by itself. But the passes for an
// accelerator see only the main graph, and the report of placement knows only that graph's nodes.
import type { ModelProto } from 'onnx-buf';
import { subgraphsOf } from '../../../shared/onnx/walk.ts';
import { calledOperator, FUNCTION_DOMAIN, withCalledFunctions } from '../layers/functions.ts';
import { TILED_LOOKUP, TILED_PRODUCT } from '../layers/tiled.ts';
import { renameTensors } from '../nodes.ts';
import { replaceNodes } from './edit.ts';

/** Many calls of a long function could make a huge graph of a peer's small one. 200 layers need less. */
const MOST_NODES = 200_000;

/** Inlines the functions that read tiles. */
export function inlineTiles(model: ModelProto): ModelProto {
  const functions = new Map(
    model.functions
      .filter(({ domain }) => domain === FUNCTION_DOMAIN)
      .filter(({ node }) => node.every((one) => subgraphsOf(one).length === 0))
      .map((local) => [local.name, local]),
  );
  let room = MOST_NODES;
  const inlined = replaceNodes(model, (call, edit) => {
    const readsTiles = [TILED_PRODUCT, TILED_LOOKUP].includes(calledOperator(call) ?? '');
    const local = readsTiles && functions.get(call.opType);
    if (!local || (room -= local.node.length) < 0) return false;
    const outer = new Map([
      ...local.input.map((name, index) => [name, call.input[index] ?? ''] as const),
      ...local.output.map((name, index) => [name, call.output[index] ?? ''] as const),
    ]);
    const rename = (name: string): string => name && (outer.get(name) ?? `${call.output[0]}/${name}`);
    for (const node of local.node) {
      const renamed = renameTensors(node, rename);
      edit.keep({ ...renamed, name: renamed.output[0] ?? '' });
    }
    return true;
  });
  return inlined === model ? model : withCalledFunctions(inlined);
}
