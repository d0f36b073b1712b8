import { toBinary } from '@bufbuild/protobuf';
import { ModelProtoSchema } from 'onnx-buf';
import type { DecoderLayout } from '../../../shared/decoder/layout.ts';
import type { DeviceInfo } from '../../../shared/devices.ts';
import { nodesIn } from '../../../shared/onnx/walk.ts';
import type { Blobs } from '../blobs.ts';
import { composeGraph, composeModel } from '../compose.ts';
import type { Manifest } from '../manifest.ts';
import { layoutOf, type Part } from '../part.ts';
import { fixShapes, shapesOf, type Shapes } from './fixed-shapes.ts';

export interface Composed {
  readonly graphs: Uint8Array[];
  readonly layout: DecoderLayout | undefined;
  /** What was changed, in short phrases. */
  readonly rewrites: string[];
  /** The input shapes that the graphs were fixed to, or null if they take any. */
  readonly shapes: Shapes | null;
}

type Target = Pick<DeviceInfo, 'ep' | 'type'>;

export function needsFixedShapes({ ep }: Target): boolean {
  return ep !== 'cpu' && ep !== 'webgpu';
}

export async function composeFor(
  blobs: Blobs,
  manifest: Manifest,
  part: Part,
  device: Target,
  shapes?: Shapes,
): Promise<Composed> {
  const layout = layoutOf(manifest, part);
  if (layout || !shapes || !needsFixedShapes(device)) {
    const graphs = [await composeGraph(blobs, manifest, part)];
    return { graphs, layout, rewrites: [], shapes: null };
  }
  const model = fixShapes(await composeModel(blobs, manifest, part), shapes);
  const graphs = [toBinary(ModelProtoSchema, model)];
  return { graphs, layout, rewrites: ['fixed shapes'], shapes: shapesOf(model) };
}

/** The CPU's graph to compare a device with: without int8 activations, which would add noise. */
export async function composeReference(
  blobs: Blobs,
  manifest: Manifest,
  part: Part,
): Promise<Composed> {
  const model = await composeModel(blobs, manifest, part);
  for (const node of nodesIn(model)) {
    node.attribute = node.attribute.filter(({ name }) => name !== 'accuracy_level');
  }
  const graphs = [toBinary(ModelProtoSchema, model)];
  return { graphs, layout: layoutOf(manifest, part), rewrites: [], shapes: null };
}
