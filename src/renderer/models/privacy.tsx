import type { ReactNode } from 'react';
import { Segmented } from '../parts/choices.tsx';

const CHOICES = { shared: 'Shared', private: 'Private' };

const MEANINGS = {
  shared: 'Shared: members of your network can fetch and run it.',
  private: 'Private: it stays on this PC, and no peer runs it.',
};

interface Properties {
  readonly isPrivate: boolean;
  /** Said in place of what the choice means. */
  readonly hint?: string;
  readonly onChange: (isPrivate: boolean) => void;
}

export function PrivacyChoice({ isPrivate, hint, onChange }: Properties): ReactNode {
  const value = isPrivate ? 'private' : 'shared';
  return (
    <div className="row">
      <Segmented
        label="Who can use the model"
        options={CHOICES}
        value={value}
        onChange={(choice) => onChange(choice === 'private')}
      />
      <span className="small muted">{hint ?? MEANINGS[value]}</span>
    </div>
  );
}
