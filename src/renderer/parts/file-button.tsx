import { useRef, type ReactNode, type Ref } from 'react';

const ATTRIBUTES = {
  files: { multiple: true },
  folder: { webkitdirectory: '' },
  picture: { accept: 'image/*' },
};

interface Picking {
  readonly picks: keyof typeof ATTRIBUTES;
  readonly onPick: (files: [File, ...File[]]) => void;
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
      <button disabled={disabled} onClick={() => input.current?.click()}>
        {label}
      </button>
      <FileInput ref={input} {...picking} />
    </>
  );
}
