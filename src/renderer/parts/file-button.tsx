import { useRef, type ReactNode } from 'react';

const ATTRIBUTES = {
  files: { multiple: true },
  folder: { webkitdirectory: '' },
  picture: { accept: 'image/*' },
};

interface Properties {
  readonly label: string;
  readonly picks: keyof typeof ATTRIBUTES;
  readonly disabled?: boolean;
  readonly onPick: (files: [File, ...File[]]) => void;
}

export function FileButton({ label, picks, disabled, onPick }: Properties): ReactNode {
  const input = useRef<HTMLInputElement>(null);
  return (
    <>
      <button disabled={disabled} onClick={() => input.current?.click()}>
        {label}
      </button>
      <input
        ref={input}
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
    </>
  );
}
