import type { ReactNode } from 'react';
import { Icon, type IconName } from './icon.tsx';
import './pager.css';

interface Properties {
  /** What one page is, such as "answer". */
  readonly noun: string;
  readonly index: number;
  readonly count: number;
  readonly onChange: (index: number) => void;
}

/** Steps through pages. With only one, it draws nothing. */
export function Pager({ noun, index, count, onChange }: Properties): ReactNode {
  if (count < 2) return null;
  const step = (icon: IconName, label: string, to: number): ReactNode => {
    const exists = to >= 0 && to < count;
    // A disabled button would drop the focus at the last page.
    return (
      <button
        type="button"
        className="quiet square"
        aria-label={label}
        title={label}
        aria-disabled={!exists}
        onClick={() => exists && onChange(to)}
      >
        <Icon name={icon} />
      </button>
    );
  };
  return (
    <span className="pager">
      {step('back', `Previous ${noun}`, index - 1)}
      <span>
        {(index + 1).toLocaleString('en')} of {count.toLocaleString('en')}
      </span>
      {step('next', `Next ${noun}`, index + 1)}
    </span>
  );
}
