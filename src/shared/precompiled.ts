// The device that a graph's compiled code (its `EPContext` nodes) was made for. No other can run it.
import { z } from 'zod';
import { StagecoachError } from './errors.ts';
import { deviceSchema } from './protocol/providers.ts';

export const compiledForSchema = z.object({
  /** Its name in the runtime. */
  provider: z.string().max(100),
  /** Absent if the files don't say. */
  device: deviceSchema.optional(),
});
export type CompiledFor = z.infer<typeof compiledForSchema>;

export const OPENVINO = 'OpenVINOExecutionProvider';
/** Our own attribute of a node that wraps an OpenVINO IR: the file of the IR's weights. */
export const IR_WEIGHTS = 'stagecoach_ir_weights';

const MAKERS = new Map([
  ['QNNExecutionProvider', 'Qualcomm'],
  [OPENVINO, 'Intel'],
  ['VitisAIExecutionProvider', 'AMD'],
]);

export const PORTABLE_REMEDY =
  'Add the GGUF file, the safetensors checkpoint or the plain ONNX export of the same model instead. Stagecoach fits those to this PC.';

/** Such as "Qualcomm's NPU". */
export function describeTarget({ provider, device }: CompiledFor): string {
  const maker = MAKERS.get(provider);
  const type = device?.toUpperCase();
  if (maker === undefined) return `the ${type ?? 'device'} of ${provider}`;
  return type
    ? `${maker}'s ${type}`
    : `${maker}'s ${provider.replace('ExecutionProvider', '')} devices`;
}

export function lacksTarget(subject: string, target: CompiledFor): StagecoachError {
  return new StagecoachError(
    'no_runnable_device',
    `${subject} is compiled for ${describeTarget(target)}, and no such device was found on this PC.`,
    `${PORTABLE_REMEDY} If the PC does have that device, the list of devices ("stagecoach devices") shows what to install.`,
  );
}
