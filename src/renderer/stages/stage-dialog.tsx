import type { ReactNode } from 'react';
import { formatSize } from '../../shared/sizes.ts';
import type { ModelSummary, StageStatus } from '../../shared/status.ts';
import { DeviceBadge } from '../parts/device-badge.tsx';
import { Dialog } from '../parts/dialog.tsx';
import { Facts } from '../parts/facts.tsx';
import { counted, hostNameOf, listOps, shortProvider } from '../parts/words.ts';
import { PinEditor } from './pins.tsx';
import { Placement } from './placement.tsx';
import { Refusals } from './refusals.tsx';
import { timeOf } from './stage-node.tsx';

const VERIFIED = {
  cpu: 'Agree with the CPU’s',
  example: 'Agree with the model’s example',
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

interface Properties {
  readonly name: string;
  readonly model: ModelSummary;
  readonly stages: readonly StageStatus[];
  readonly onPinned: () => void;
  readonly onClose: () => void;
}

export function StageDialog({ name, model, stages, onPinned, onClose }: Properties): ReactNode {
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
