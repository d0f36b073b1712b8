import { useRef, useState, type ReactNode } from 'react';

export function CopyField({ label, text }: { label: string; text: string }): ReactNode {
  const field = useRef<HTMLInputElement>(null);
  const [outcome, setOutcome] = useState('Copy');
  const copy = async (): Promise<void> => {
    try {
      await navigator.clipboard.writeText(text);
      setOutcome('Copied');
    } catch {
      // A browser gives no clipboard to a page that comes over plain HTTP from another PC.
      field.current?.select();
      setOutcome('Press Ctrl+C');
    }
  };
  return (
    <div className="row">
      <input ref={field} className="grow code" aria-label={label} value={text} readOnly />
      <button aria-live="polite" onClick={() => void copy()} onBlur={() => setOutcome('Copy')}>
        {outcome}
      </button>
    </div>
  );
}
