import { useState, type ReactNode } from 'react';
import { StagecoachError } from '../../shared/errors.ts';
import type { Device } from '../../shared/protocol/providers.ts';
import type { ModelSummary, Pin } from '../../shared/status.ts';
import { call } from '../host/bridge.ts';
import { useTask } from '../host/task.ts';
import { Icon } from '../parts/icon.tsx';
import { Form, Segmented } from '../parts/inputs.tsx';
import { Option } from '../parts/layout.tsx';
import { TaskReport } from '../parts/task-report.tsx';
import { formatFraction } from '../parts/words.ts';
import { DEVICE_CHOICES } from '../settings/fields.ts';

export function pinOf({ pins }: ModelSummary, stage: string): Pin | undefined {
  return Object.hasOwn(pins, stage) ? pins[stage] : undefined;
}

export function fractionOf(percent: string): number | undefined {
  if (percent.trim() === '') return undefined;
  const fraction = Number(percent.replace('%', '').replace(',', '.')) / 100;
  if (fraction >= 0 && fraction <= 1) return fraction;
  throw new StagecoachError(
    'invalid_request',
    `"${percent}" is not a percentage.`,
    'Give 0 to 100.',
  );
}

interface Properties {
  readonly model: ModelSummary;
  readonly stage: string;
  readonly onPinned: () => void;
}

export function PinEditor({ model, stage, onPinned }: Properties): ReactNode {
  const pin = pinOf(model, stage);
  const least = pin?.min_fraction_on_target;
  const { state, isRunning, start } = useTask();
  const [device, setDevice] = useState<Device | 'auto'>(pin?.device ?? 'auto');
  const [percent, setPercent] = useState(
    least === undefined ? '' : String(+(least * 100).toFixed(4)),
  );
  const apply = (): void =>
    start(async () => {
      await call('pin', {
        model: model.name,
        stage,
        device: device === 'auto' ? undefined : device,
        min_fraction_on_target: fractionOf(percent),
      });
      onPinned();
    });
  return (
    <Form className="stack" onSubmit={apply}>
      <Option title="Pin to a device" help="A pinned stage runs there or not at all.">
        <Segmented
          label="Pin to a device"
          options={DEVICE_CHOICES}
          value={device}
          onChange={setDevice}
        />
      </Option>
      <Option title="Least placement" help="A GPU or NPU that takes less of the stage is refused.">
        <input
          size={7}
          inputMode="decimal"
          aria-label="Least placement, in percent"
          placeholder="Default"
          value={percent}
          onChange={({ target }) => setPercent(target.value)}
        />
        %
        <button className="primary" disabled={isRunning}>
          Apply
        </button>
      </Option>
      <TaskReport state={state} />
    </Form>
  );
}

/** Every pin, also those of stages that the model is not cut into now. */
export function PinList({ model }: { model: ModelSummary }): ReactNode {
  const { state, start } = useTask();
  return (
    <>
      {Object.entries(model.pins).map(([stage, { device, min_fraction_on_target: least }]) => (
        <p key={stage} className="row muted">
          <Icon name="pin" />
          <span>
            {stage} {device ? `is pinned to the ${device.toUpperCase()}` : 'may run on any device'}
            {least !== undefined && `, with a placement of at least ${formatFraction(least)}`}.
          </span>
          <button
            className="quiet small"
            aria-label={`Unpin ${stage}`}
            onClick={() => start(() => call('pin', { model: model.name, stage }))}
          >
            Unpin
          </button>
        </p>
      ))}
      <TaskReport state={state} />
    </>
  );
}
