import { useId, useRef, type ReactNode, type Ref } from 'react';

interface SwitchProperties {
  readonly label: string;
  readonly id?: string;
  readonly isOn: boolean;
  readonly onChange: (isOn: boolean) => void;
}

interface SegmentedProperties<Value extends string> {
  readonly label: string;
  /** Each value's label, in the order shown. */
  readonly options: Readonly<Record<Value, string>>;
  readonly value: Value;
  readonly onChange: (value: Value) => void;
}

const ATTRIBUTES = {
  files: { multiple: true },
  folder: { webkitdirectory: '' },
  file: {},
  picture: { accept: 'image/*' },
  pictures: { accept: 'image/*', multiple: true },
  sounds: { accept: 'audio/*,video/webm,video/mp4', multiple: true },
};

interface Picking {
  readonly picks: keyof typeof ATTRIBUTES;
  readonly onPick: (files: [File, ...File[]]) => void;
}

interface FormProperties {
  readonly id?: string;
  readonly className: string;
  readonly onSubmit: (fields: FormData) => void;
  readonly children: ReactNode;
}

/** A form that Enter submits to the page's own code. */
export function Form({ id, className, onSubmit, children }: FormProperties): ReactNode {
  return (
    <form
      id={id}
      className={className}
      onSubmit={(event) => {
        event.preventDefault();
        onSubmit(new FormData(event.currentTarget));
      }}
    >
      {children}
    </form>
  );
}

/** Unseen. Its `click()` opens the system's dialog. */
export function FileInput(properties: Picking & { ref: Ref<HTMLInputElement> }): ReactNode {
  const { ref, picks, onPick } = properties;
  return (
    <input
      ref={ref}
      type="file"
      hidden
      {...ATTRIBUTES[picks]}
      onChange={({ target }) => {
        const [first, ...others] = target.files ?? [];
        // Otherwise picking the same file again would be no change.
        target.value = '';
        if (first) onPick([first, ...others]);
      }}
    />
  );
}

export function FileButton(properties: Picking & { label: string; disabled?: boolean }): ReactNode {
  const { label, disabled, ...picking } = properties;
  const input = useRef<HTMLInputElement>(null);
  return (
    <>
      <button type="button" disabled={disabled} onClick={() => input.current?.click()}>
        {label}
      </button>
      <FileInput ref={input} {...picking} />
    </>
  );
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
