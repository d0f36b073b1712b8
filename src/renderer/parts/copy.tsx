import { useEffect, useState, type ReactNode } from 'react';

/** A browser gives no clipboard to a page that comes over plain HTTP from another PC. */
function copyByCommand(text: string): boolean {
  const fill = (event: ClipboardEvent): void => {
    event.preventDefault();
    event.clipboardData?.setData('text/plain', text);
  };
  document.addEventListener('copy', fill);
  // eslint-disable-next-line @typescript-eslint/no-deprecated -- nothing else works there
  const isCopied = document.execCommand('copy');
  document.removeEventListener('copy', fill);
  return isCopied;
}

interface Properties {
  readonly text: string;
  readonly label?: string;
  readonly className?: string;
}

export function CopyButton({ text, label = 'Copy', className }: Properties): ReactNode {
  const [outcome, setOutcome] = useState<string>();
  useEffect(() => {
    const timer = setTimeout(() => setOutcome(undefined), 2500);
    return () => clearTimeout(timer);
  }, [outcome]);
  const copy = async (): Promise<void> => {
    try {
      await navigator.clipboard.writeText(text);
      setOutcome('Copied');
    } catch {
      setOutcome(copyByCommand(text) ? 'Copied' : 'Not copied');
    }
  };
  return (
    <button type="button" className={className} aria-live="polite" onClick={() => void copy()}>
      {outcome ?? label}
    </button>
  );
}

export function CopyField({ label, text }: { label: string; text: string }): ReactNode {
  return (
    <div className="row">
      <input className="grow code" aria-label={label} value={text} readOnly />
      <CopyButton text={text} />
    </div>
  );
}

export function CodeBlock({ label, text }: { label: string; text: string }): ReactNode {
  return (
    <div className="code-block">
      <div className="row">
        <span className="grow small muted clipped">{label}</span>
        <CopyButton className="quiet small" text={text} />
      </div>
      <pre tabIndex={0}>
        <code>{text}</code>
      </pre>
    </div>
  );
}
