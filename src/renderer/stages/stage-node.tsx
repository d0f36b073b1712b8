import type { ReactNode } from 'react';
import { formatSize } from '../../shared/sizes.ts';
import type { ModelSummary, StageStatus } from '../../shared/status.ts';
import { DeviceBadge } from '../parts/device-badge.tsx';
import { Icon } from '../parts/icon.tsx';
import { formatDuration, hostNameOf, listOps } from '../parts/words.ts';
import { pinOf } from './pins.tsx';
import { Placement } from './placement.tsx';

export function timeOf({ runs, total_run_s: totalS }: StageStatus): string {
  return runs === 0 ? 'not run yet' : `${formatDuration(totalS / runs)} a run`;
}

function Figures({ stage }: { stage: StageStatus }): ReactNode {
  const fallen = listOps(stage.fallback_ops);
  const onDevice = stage.device_memory_bytes;
  return (
    <>
      <p className="row">
        <span className="grow clipped muted">{hostNameOf(stage)}</span>
        {stage.verified === 'unverified' && <strong className="warning">Unverified</strong>}
        <span className="muted">{timeOf(stage)}</span>
      </p>
      <p className="row">
        <DeviceBadge device={stage.device} title={stage.device_name} />
        <Placement
          label={`Nodes of ${stage.name} on its device`}
          device={stage.device}
          fraction={stage.fraction_on_target}
        />
      </p>
      <p className={fallen ? 'clipped warning' : 'clipped muted'}>
        {fallen
          ? `Fell back: ${fallen}`
          : stage.fraction_on_target === 1
            ? 'Nothing fell back'
            : '–'}
      </p>
      <p className="clipped">
        RSS {formatSize(stage.rss_bytes)}
        {onDevice !== null && ` · ${stage.device.toUpperCase()} ${formatSize(onDevice)}`}
      </p>
    </>
  );
}

interface Properties {
  readonly name: string;
  readonly model: ModelSummary;
  /** Undefined while it is not loaded. */
  readonly stage: StageStatus | undefined;
  readonly onOpen: () => void;
}

export function StageNode({ name, model, stage, onOpen }: Properties): ReactNode {
  const pinned = pinOf(model, name)?.device;
  const refusing = model.refusals.filter((refusal) => refusal.stage === name);
  return (
    <div
      className={`stage-node small ${stage ? stage.device : 'unloaded'}`}
      role="group"
      aria-label={name}
    >
      <p className="row name">
        <button className="grow" title={name} onClick={onOpen}>
          <span>{name}</span>
        </button>
        {pinned && (
          <span className="muted" role="img" aria-label={`Pinned to the ${pinned.toUpperCase()}`}>
            <Icon name="pin" />
          </span>
        )}
      </p>
      {stage ? (
        <Figures stage={stage} />
      ) : (
        <div className="grow muted">
          <p>Not loaded</p>
          {refusing.length > 0 && (
            <p className="warning">
              Refused on the{' '}
              {[...new Set(refusing.map(({ device }) => device.toUpperCase()))].join(' and ')}
            </p>
          )}
        </div>
      )}
    </div>
  );
}
