import type { ModelProto } from 'onnx-buf';
import { isRecurrent } from '../../shared/decoder/state.ts';
import type { DeviceInfo } from '../../shared/devices.ts';
import type { InstructionSet } from '../../shared/kernels.ts';
import { isQuantized } from '../models/quantized-blocks.ts';
import { composeModel } from '../models/compose.ts';
import { hasPrecompiledBlock } from '../models/inspect-block.ts';
import { channelCopiesFor, choiceFor } from '../models/lower/by-channel.ts';
import {
  composeAsStored,
  composeFor,
  composeForKernels,
  composePipeline,
  type Composed,
} from '../models/lower/for-device.ts';
import { copiesForExperts } from '../models/lower/fused-experts.ts';
import { needsOf } from '../models/lower/needs.ts';
import { copiesFor } from '../models/lower/unpack-tiles.ts';
import { isDecoder, type Manifest } from '../models/manifest.ts';
import type { Copy } from '../models/weights/unpacked.ts';
import { blamingKernels } from './kernel-fallback.ts';
import type { SampleRun } from './sample-run.ts';
import type { StageSpec } from './spec.ts';

/** A stage's graphs, with the set of our kernels that they need, if any. */
export type Graphs = Composed & { readonly kernels?: InstructionSet };

/** The graphs that a stage loads on a device. A device that wants fixed shapes gets the sample's. */
export async function graphsFor(
  spec: StageSpec,
  device: DeviceInfo,
  sample: SampleRun | undefined,
  signal: AbortSignal,
): Promise<Graphs> {
  return (
    (await composePipeline(spec.host.blobs, spec.model.manifest, spec.part)) ??
    (await composeWithKernels(spec, device, signal)) ??
    compose(spec, device, sample)
  );
}

/** Undefined unless our kernels may run the stage, and it has something for them. */
async function composeWithKernels(
  spec: StageSpec,
  device: DeviceInfo,
  signal: AbortSignal,
): Promise<Graphs | undefined> {
  const { manifest } = spec.model;
  const kernels = spec.kernelsOn(device);
  if (!kernels) return undefined;
  const composing = composeForKernels(spec.host.blobs, manifest, spec.part);
  const composed = await blamingKernels(composing, signal);
  // The estimate has counted on our products, and on our pages in place of fused attention's cache.
  const lacksPages =
    composed?.layout?.in_place === true && !composed.layout.state.every(isRecurrent);
  if ((!composed || lacksPages) && isQuantized(manifest, spec.part))
    spec.host.hardware.kernels.misjudged.add(spec.model.id);
  return composed && { ...composed, kernels };
}

async function compose(spec: StageSpec, device: DeviceInfo, sample?: SampleRun): Promise<Composed> {
  const { host, model, part, terms } = spec;
  const release = await terms?.holdCopies(
    copiesOn(device, await composeModel(host.blobs, model.manifest, part), model.manifest),
  );
  return lower(spec, device, sample).finally(release);
}

/** The files that rewriting a stored graph for a device makes. */
function copiesOn(device: DeviceInfo, stored: ModelProto, manifest: Manifest): Copy[] {
  const needs = needsOf(device);
  const choice = choiceFor(needs, isDecoder(manifest));
  if (choice) return channelCopiesFor(stored, choice);
  return [
    ...copiesFor(stored, { withLookups: device.ep !== 'cpu' }),
    ...(needs.fusesExperts ? copiesForExperts(stored) : []),
  ];
}

async function lower(spec: StageSpec, device: DeviceInfo, sample?: SampleRun): Promise<Composed> {
  const { host, model, part, settings } = spec;
  const staysAsStored =
    settings.worker !== null ||
    (device.ep !== 'cpu' && (await hasPrecompiledBlock(host.blobs, model.manifest, part)));
  if (staysAsStored) return composeAsStored(host.blobs, model.manifest, part);
  const shapes = sample?.inputs?.map(({ name, shape }): [string, number[]] => [name, [...shape]]);
  return composeFor(host.blobs, model.manifest, part, device, shapes && Object.fromEntries(shapes));
}
