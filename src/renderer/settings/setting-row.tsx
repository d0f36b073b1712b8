import { useId, useState, type ReactNode } from 'react';
import type { DeviceList } from '../../shared/devices.ts';
import { asStagecoachError, type ErrorBody } from '../../shared/errors.ts';
import {
  DEFAULT_SETTINGS,
  FILE_ONLY_SETTINGS,
  type SettingKey,
  type Settings,
} from '../../shared/settings.ts';
import type { PendingSettings } from '../../shared/status.ts';
import { useSetting, type Setting } from '../host/task.ts';
import { ScheduleEditor } from '../lending/schedule-editor.tsx';
import { CopyField } from '../parts/copy.tsx';
import { Segmented, Switch } from '../parts/inputs.tsx';
import { ErrorNotice, TaskReport } from '../parts/task-report.tsx';
import { shortProvider } from '../parts/words.ts';
import { FIELDS, valueOfText } from './fields.ts';

type Value = Settings[SettingKey];

const textOf = (value: Value): string =>
  Array.isArray(value) ? value.join(', ') : String(value ?? '');

interface TypedProperties {
  readonly name: SettingKey;
  readonly id: string;
  readonly setting: Setting<Value>;
}

/** A refusal appears below its field, which may be the last thing in view. */
function reveal(element: HTMLElement | null): void {
  element?.scrollIntoView({ block: 'nearest' });
}

/**
 * Enter, or leaving the field, stores what was typed. A refused value stays: Enter tries it again,
 * since another setting may have been the reason, and Esc takes it back.
 */
function TypedValue({ name, id, setting }: TypedProperties): ReactNode {
  const { value, refused } = setting;
  const { kind, placeholder } = FIELDS[name];
  const [draft, setDraft] = useState<string>();
  const [error, setError] = useState<ErrorBody>();
  const [isFocused, setFocused] = useState(false);
  const forget = (): void => {
    setDraft(undefined);
    setError(undefined);
  };
  const commit = (): void => {
    try {
      if (draft === textOf(value)) setting.dismiss();
      else if (draft !== undefined) setting.set(valueOfText(name, draft));
      forget();
    } catch (thrown) {
      setError(asStagecoachError(thrown).toBody());
    }
  };
  return (
    <>
      <input
        id={id}
        className={kind === 'number' ? 'short' : 'long'}
        type={kind === 'secret' && !isFocused ? 'password' : 'text'}
        inputMode={kind === 'number' ? 'numeric' : undefined}
        autoComplete="off"
        spellCheck={false}
        aria-invalid={error !== undefined || refused !== undefined}
        placeholder={placeholder}
        value={draft ?? textOf(refused ?? value)}
        onChange={({ target }) => setDraft(target.value)}
        onFocus={() => setFocused(true)}
        onBlur={() => {
          setFocused(false);
          commit();
        }}
        onKeyDown={({ key }) => {
          if (key === 'Enter') {
            if (draft === undefined && refused !== undefined) setting.set(refused);
            else commit();
          }
          if (key !== 'Escape') return;
          forget();
          setting.dismiss();
        }}
      />
      {error && (
        <div className="whole" ref={reveal}>
          <ErrorNotice error={error} />
        </div>
      )}
    </>
  );
}

interface Properties {
  readonly name: SettingKey;
  readonly settings: Settings;
  readonly hardware: DeviceList | null;
  readonly waitsFor: PendingSettings[SettingKey];
}

const WAITS = {
  restart: 'Takes effect when Stagecoach starts again.',
  requests: 'Waiting: takes effect when the running answers have ended.',
};

export function SettingRow({ name, settings, hardware, waitsFor }: Properties): ReactNode {
  const { label, help, kind, choices, placeholder = '' } = FIELDS[name];
  const setting = useSetting(name, settings[name]);
  const { value, set, state } = setting;
  const id = useId();
  const text = textOf(value);
  const isChanged = text !== textOf(DEFAULT_SETTINGS[name]);

  const control = (): ReactNode => {
    if (FILE_ONLY_SETTINGS.includes(name)) {
      return (
        <>
          <span className={isChanged ? 'code value' : 'muted'}>{text || 'None'}</span>
          <div className="whole">
            <CopyField
              label={`The command that sets ${name}`}
              text={`stagecoach config set ${name} ${placeholder}`}
            />
          </div>
        </>
      );
    }
    if (name === 'first_start') return <button onClick={() => set(true)}>Show the guide</button>;
    if (name === 'schedule') {
      return (
        <div className="whole">
          <ScheduleEditor stored={settings.schedule} />
        </div>
      );
    }
    if (name === 'adapter') {
      const adapters = hardware?.devices.filter(({ type }) => type !== 'cpu') ?? [];
      return (
        <select
          id={id}
          className="long"
          value={text}
          onChange={({ target }) => set(target.value || null)}
        >
          <option value="">Any</option>
          {adapters.map((device) => (
            <option key={device.id} value={device.id}>
              {device.name} ({shortProvider(device.provider)})
            </option>
          ))}
          {isChanged && adapters.every((device) => device.id !== text) && <option>{text}</option>}
        </select>
      );
    }
    if (typeof value === 'boolean')
      return <Switch id={id} label={label} isOn={value} onChange={set} />;
    if (choices)
      return (
        <Segmented
          label={label}
          options={choices}
          value={text}
          onChange={(choice) => set(choice || null)}
        />
      );
    return <TypedValue name={name} id={id} setting={setting} />;
  };

  return (
    <div className="option" data-setting={name}>
      <div className="about">
        <label htmlFor={id}>{label}</label>
        <p>
          {help}{' '}
          {waitsFor && (
            <strong className="warning" role="status">
              {WAITS[waitsFor]}
            </strong>
          )}
        </p>
      </div>
      {kind && isChanged && (
        <button
          className="quiet small"
          aria-label={`Reset ${label}`}
          onClick={() => set(DEFAULT_SETTINGS[name])}
        >
          Reset
        </button>
      )}
      {control()}
      {state.phase === 'failed' && (
        <div className="whole" ref={reveal}>
          <TaskReport state={state} />
        </div>
      )}
    </div>
  );
}
