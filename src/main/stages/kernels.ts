import { RUNTIME_KERNELS, type CpuKernels } from '../../shared/devices.ts';
import { messageOf } from '../../shared/errors.ts';
import { instructionSet } from '../../shared/kernel-library.ts';
import type { InstructionSet } from '../../shared/kernels.ts';
import type { Settings } from '../../shared/settings.ts';
import type { Notices } from '../home/notices.ts';
import type { Model } from '../models/manifest.ts';

const CONSEQUENCE = "ONNX Runtime's kernels, which are slower and need more memory";

/** Whether this host's stages get our CPU kernels. What it learns lasts until the host stops. */
export class Kernels {
  /** Whether they have passed the gate. */
  hasPassed = false;
  private found: { set?: InstructionSet; fault?: string } | undefined;
  /** The ids of the models that they can't run. */
  private readonly excluded = new Set<string>();
  /** The ids of the models of which they run less than the manifest suggests. Those reserve as without them. */
  readonly misjudged = new Set<string>();

  constructor(
    private readonly notices: Notices,
    private readonly settings: () => Settings,
  ) {}

  /** The instruction set for a stage on the CPU, or undefined for the runtime's kernels. */
  choose({ kernels, worker }: Settings, model?: Model): InstructionSet | undefined {
    const isExcluded = model !== undefined && this.excluded.has(model.id);
    return kernels === 'runtime' || worker !== null || isExcluded ? undefined : this.library.set;
  }

  status(): CpuKernels {
    const settings = this.settings();
    const set = this.choose(settings);
    if (set) return { name: set, reason: null };
    const reason =
      settings.worker !== null
        ? 'An outside worker runs the stages.'
        : settings.kernels === 'runtime'
          ? 'The setting "kernels" asks for them.'
          : (this.library.fault ?? 'Stagecoach has none of its own for this processor and system.');
    return { name: RUNTIME_KERNELS, reason };
  }

  /** Gives them up for all models. */
  refuse(cause: unknown): void {
    const fault = `Stagecoach's own CPU kernels don't work on this PC. ${sentenceOf(cause)}`;
    this.found = { fault };
    this.notices.add(
      `${fault} Quantised models run on ${CONSEQUENCE}. Install Stagecoach again; if that doesn't help, report it with the output of "stagecoach doctor".`,
    );
  }

  /** Gives them up for one model. */
  exclude({ id, name }: Model, cause: unknown): void {
    this.excluded.add(id);
    this.notices.add(
      `"${name}" did not load with Stagecoach's own CPU kernels, so it runs on ${CONSEQUENCE}. ${sentenceOf(cause)}`,
    );
  }

  /** Has the next stage look for the library, and gate it, afresh. */
  reset(): void {
    this.found = undefined;
    this.hasPassed = false;
  }

  private get library(): NonNullable<Kernels['found']> {
    try {
      this.found ??= { set: instructionSet() };
    } catch (error) {
      this.refuse(error);
    }
    return this.found ?? {};
  }
}

/** The worker's process id is left out, or each run of the host would add a notice of its own. */
function sentenceOf(cause: unknown): string {
  return messageOf(cause)
    .replace(/^The worker \d+/, 'The worker')
    .replace(/\s+/g, ' ')
    .replace(/[. ]*$/, '.');
}
