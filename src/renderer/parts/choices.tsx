import { useId, type ReactNode } from 'react';

interface SwitchProperties {
  readonly label: string;
  readonly id?: string;
  readonly isOn: boolean;
  readonly onChange: (isOn: boolean) => void;
}

export function Switch({ label, id, isOn, onChange }: SwitchProperties): ReactNode {
  return (
    <input
      id={id}
      type="checkbox"
      role="switch"
      className="switch"
      aria-label={label}
      checked={isOn}
      onChange={({ target }) => onChange(target.checked)}
    />
  );
}

interface SegmentedProperties<Value extends string> {
  readonly label: string;
  /** Each value's label, in the order shown. */
  readonly options: Readonly<Record<Value, string>>;
  readonly value: Value;
  readonly onChange: (value: Value) => void;
}

/** Radio buttons, side by side as one control. */
export function Segmented<Value extends string>(properties: SegmentedProperties<Value>): ReactNode {
  const { label, options, value, onChange } = properties;
  const name = useId();
  return (
    <div className="segmented" role="radiogroup" aria-label={label}>
      {(Object.keys(options) as Value[]).map((option) => (
        <label key={option}>
          <input
            type="radio"
            name={name}
            checked={option === value}
            onChange={() => onChange(option)}
          />
          {options[option]}
        </label>
      ))}
    </div>
  );
}
