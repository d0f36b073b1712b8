import type { ReactNode } from 'react';
import type { Status } from '../../shared/status.ts';
import { useSetting } from '../host/setting.ts';
import { Card } from '../parts/card.tsx';
import { Segmented } from '../parts/choices.tsx';
import { TaskReport } from '../parts/task-report.tsx';
import { counted } from '../parts/words.ts';
import { LENDING_MODES } from '../settings/fields.ts';
import { ScheduleEditor } from './schedule-editor.tsx';

export function LendingTimes({ status: { settings, lending } }: { status: Status }): ReactNode {
  const mode = useSetting('contribute', settings.contribute);
  const explanations: typeof LENDING_MODES = {
    idle: `After ${counted(settings.idle_minutes, 'minute')} without input, on mains power, while other programs use under ${settings.idle_cpu_percent}% of the CPU. It stops as soon as you are back.`,
    schedule: 'When you are away, but only within these hours.',
    always: 'Also while you work, and on battery, at low priority.',
    never: 'You can still use what the others lend.',
  };
  return (
    <Card
      title="When to lend"
      actions={
        <Segmented
          label="When to lend"
          options={LENDING_MODES}
          value={mode.value}
          onChange={mode.set}
        />
      }
    >
      <p className="muted">{explanations[mode.value]}</p>
      {mode.value === 'idle' && !lending.sees_input && (
        <p className="notice">
          Stagecoach can’t see keyboard or mouse input here, so it can’t tell when you are away.
        </p>
      )}
      {mode.value === 'schedule' && <ScheduleEditor stored={settings.schedule} />}
      <TaskReport state={mode.state} />
    </Card>
  );
}
