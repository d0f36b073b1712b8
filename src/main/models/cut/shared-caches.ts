// Some models' later layers attend to an earlier layer's keys and values. Those then cross the cuts as
// activations, and each layer declares a cache of its own, so a stage may start at any of them.
import type { NodeProto } from 'onnx-buf';
import { isKv, type StateTensor } from '../../../shared/decoder/state.ts';
import { GQA_INPUT } from '../lower/windows.ts';
import { integerAttribute } from '../nodes.ts';

const SETTINGS = ['kv_num_heads', 'do_rotary', 'rotary_interleaved', 'local_window_size'];

/** Returns a function that adds `shared` to the caches which several of these nodes fill alike. */
export function sharedCachesOf(nodes: readonly NodeProto[]): (tensor: StateTensor) => StateTensor {
  const firsts = new Map<string, NodeProto>();
  const shared = new Map<string | undefined, string | undefined>();
  for (const node of nodes) {
    if (node.opType !== 'GroupQueryAttention' || !node.input[1]) continue;
    const first = firsts.get(contentsOf(node));
    if (!first) firsts.set(contentsOf(node), node);
    for (const past of first ? [GQA_INPUT.pastKeys, GQA_INPUT.pastKeys + 1] : []) {
      const name = first?.input[past];
      shared.set(name, name).set(node.input[past], name);
    }
  }
  return (tensor) =>
    isKv(tensor) && shared.has(tensor.past)
      ? { ...tensor, shared: shared.get(tensor.past) }
      : tensor;
}

/** All that decides what an attention's cache holds. */
function contentsOf(node: NodeProto): string {
  const [, keys, values] = node.input;
  const rotation = node.input.slice(GQA_INPUT.cosines, GQA_INPUT.bias);
  // The inputs after the sinks quantise or normalise the keys.
  const others = node.input.slice(GQA_INPUT.sinks + 1);
  const settings = SETTINGS.map((name) => integerAttribute(node, name));
  return JSON.stringify([keys, values, rotation, others, settings]);
}
