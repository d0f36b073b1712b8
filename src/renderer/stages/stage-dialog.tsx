import type { ReactNode } from 'react';
import { describeKernels } from '../../shared/devices.ts';
import { uniqueBy } from '../../shared/lists.ts';
import { formatSize } from '../../shared/sizes.ts';
import type { ModelSummary, StageStatus } from '../../shared/status.ts';
import { Dialog } from '../parts/dialog.tsx';
import { DeviceBadge, Facts } from '../parts/figures.tsx';
import { ErrorNotice } from '../parts/task-report.tsx';
import { counted, hostNameOf, listOps, shortProvider } from '../parts/words.ts';
import { PinEditor } from './pins.tsx';
import { timeOf } from './stage-graph.tsx';
import { Placement } from './stage-table.tsx';

interface RefusalsProperties {
  readonly model: ModelSummary;
  readonly stages: readonly StageStatus[];
  /** Shows only this stage's refusals. */
  readonly only?: string;
}

const VERIFIED = {
  cpu: 'Agree with the CPU’s',
  example: 'Agree with the model’s example',
  itself: 'Precompiled, so checked only against itself: prompts agree with single tokens',
  unverified: <span className="warning">Unverified: there was nothing to compare them with</span>,
};

function StageFacts({ stage }: { stage: StageStatus }): ReactNode {
  const { device, device_memory_bytes: deviceBytes } = stage;
  const placement = (label: string, fraction: number | null): ReactNode => (
    <Placement label={label} device={device} fraction={fraction} />
  );
  const nodes = Object.entries(stage.node_counts).map(
    ([provider, count]) => `${count} on ${shortProvider(provider)}`,
  );
  return (
    <div className="columns">
      <Facts
        facts={{
          Host: hostNameOf(stage),
          Device: (
            <>
              <DeviceBadge device={device} /> {stage.device_name}
            </>
          ),
          Provider: shortProvider(stage.provider),
          Kernels: device === 'cpu' && describeKernels(stage.kernels),
          RSS: `${formatSize(stage.rss_bytes)}, at most ${formatSize(stage.peak_rss_bytes)}`,
          [`${device.toUpperCase()} memory`]:
            deviceBytes !== null && `${formatSize(deviceBytes)}, which may overlap RSS`,
          Time:
            stage.runs === 0
              ? 'Not run yet'
              : `${timeOf(stage)}, over ${counted(stage.runs, 'run')}`,
        }}
      />
      <Facts
        facts={{
          'By nodes': placement('Placement by nodes', stage.fraction_on_target),
          'By weight': placement('Placement by weight', stage.weight_fraction_on_target),
          Nodes: nodes.join(', ') || null,
          'Fell back': listOps(stage.fallback_ops) || (stage.fraction_on_target === 1 && 'Nothing'),
          Outputs: stage.verified && VERIFIED[stage.verified],
          Rewrites: stage.rewrites.join(', ') || null,
        }}
      />
    </div>
  );
}

interface StageDialogProperties {
  readonly name: string;
  readonly model: ModelSummary;
  readonly stages: readonly StageStatus[];
  readonly onPinned: () => void;
  readonly onClose: () => void;
}

export function StageDialog({
  name,
  model,
  stages,
  onPinned,
  onClose,
}: StageDialogProperties): ReactNode {
  const stage = stages.find((candidate) => candidate.name === name);
  return (
    <Dialog title={`Stage: ${name}`} isWide onClose={onClose}>
      {stage ? (
        <StageFacts stage={stage} />
      ) : (
        <p className="muted">Load or run the model to see this stage’s placement and memory.</p>
      )}
      <Refusals model={model} stages={stages} only={name} />
      <hr />
      <PinEditor model={model} stage={name} onPinned={onPinned} />
    </Dialog>
  );
}

/** The refusals that this host has stored, and those of loaded stages, which may run on a peer. */
export function Refusals({ model, stages, only }: RefusalsProperties): ReactNode {
  const live = stages.flatMap(({ name, refusals }) =>
    refusals.map((one) => ({ ...one, stage: name })),
  );
  const all = uniqueBy(
    [...live, ...model.refusals],
    (one) => `${one.stage}/${one.device}/${one.code}`,
  );
  return all
    .filter(({ stage }) => only === undefined || stage === only)
    .map((refusal, index) => {
      const name = refusal.device_name === undefined ? '' : ` (${refusal.device_name})`;
      const headline = `“${refusal.stage}” can’t run on the ${refusal.device.toUpperCase()}${name}`;
      return <ErrorNotice key={index} headline={headline} error={refusal} />;
    });
}
