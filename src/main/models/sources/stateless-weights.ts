// Turns a description without state and named tensors, from any source, into a plain ONNX graph.
import { isDeepStrictEqual } from 'node:util';
import type { ModelProto } from 'onnx-buf';
import type { Quantization } from '../../../shared/bridge.ts';
import { sum } from '../../../shared/lists.ts';
import { byteCount, elementCount } from '../../../shared/tensor.ts';
import { checkFreeSpace } from '../blobs.ts';
import { storedIn, tensorsRead } from '../layers/decoder.ts';
import { Graph } from '../layers/graph.ts';
import { buildStateless, type Ports } from '../layers/stateless.ts';
import { storeRows, type Weight } from '../weights/convert.ts';
import { onAllCores } from '../weights/cores.ts';
import { formatOf } from '../weights/quantize.ts';
import type { SourceTensor } from '../weights/source-tensor.ts';
import { misfit, uncalledFor } from './conversion.ts';
import type { Job } from './job.ts';

/**
 * `tensors` have the names that the description uses, and it must read them all. It sees their shapes
 * in `graph.found`. Quantising rounds what `linear` and `lookUp` read, and leaves the rest float32.
 */
export async function convertStateless(
  job: Pick<Job, 'blobs' | 'report'>,
  tensors: readonly SourceTensor[],
  quantization: Quantization,
  describe: (graph: Graph) => Ports,
): Promise<ModelProto> {
  const { graph, result, weights } = await storeDescribed(job, tensors, quantization, describe);
  return buildStateless(graph, result, weights, job.blobs);
}

/** The same without the building, and so for any graph. `result` is what `describe` has returned. */
export async function storeDescribed<Result>(
  { blobs, report }: Pick<Job, 'blobs' | 'report'>,
  tensors: readonly SourceTensor[],
  quantization: Quantization,
  describe: (graph: Graph) => Result,
): Promise<{ graph: Graph; result: Result; weights: Map<string, Weight> }> {
  const found = new Map(tensors.map(({ name, shape }) => [name, { shape }]));
  const graph = new Graph(quantization, [], found);
  const result = describe(graph);
  const missing = [...tensorsRead(graph)].find((name) => !found.has(name));
  if (missing !== undefined) throw misfit(missing, 'is missing', graph.tensors.get(missing));
  const described = tensors.map((tensor) => {
    const { name, shape } = tensor;
    const spec = graph.tensors.get(name);
    if (!spec) throw uncalledFor(name);
    if (isDeepStrictEqual(shape, spec.shape)) return { tensor, spec };
    throw misfit(name, `has the shape [${shape.join(', ')}]`, spec);
  });
  const storedBytes = sum(storedIn(graph).map(({ dtype, shape }) => byteCount(dtype, shape)));
  checkFreeSpace(blobs.folder, storedBytes);

  const text = quantization === 'none' ? 'Converting to float32' : `Quantising to ${quantization}`;
  const totalBytes = 4 * sum(tensors.map(({ shape }) => elementCount(shape)));
  let doneBytes = 0;
  const weights = await onAllCores(described, async ({ tensor, spec }) => {
    const prepared = { ...tensor, transform: spec.transform };
    const files = await storeRows(blobs, [prepared], formatOf(spec, quantization));
    doneBytes += 4 * elementCount(tensor.shape);
    report({ text, done_bytes: doneBytes, total_bytes: totalBytes });
    return [tensor.name, { shape: tensor.shape, ...files }] satisfies [string, Weight];
  });
  return { graph, result, weights: new Map(weights) };
}
