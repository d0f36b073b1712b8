import type { ReactNode } from 'react';
import { Segmented } from '../parts/choices.tsx';
import { setKeepsPrivate, useImports } from './imports.ts';

const CHOICES = { shared: 'Shared', private: 'Private' };

export function describePrivacy(isPrivate: boolean): string {
  return isPrivate
    ? 'Private: it stays on this PC, and no peer runs it.'
    : 'Shared: members of your network can fetch and run it.';
}

interface Properties {
  readonly isPrivate: boolean;
  readonly onChange: (isPrivate: boolean) => void;
}

export function PrivacyChoice({ isPrivate, onChange }: Properties): ReactNode {
  return (
    <div className="row">
      <Segmented
        label="Who can use the model"
        options={CHOICES}
        value={isPrivate ? 'private' : 'shared'}
        onChange={(choice) => onChange(choice === 'private')}
      />
      <span className="small muted">{describePrivacy(isPrivate)}</span>
    </div>
  );
}

/** The choice for the models that are being added. */
export function ImportPrivacy(): ReactNode {
  const keepsPrivate = useImports((imports) => imports.keepsPrivate);
  return <PrivacyChoice isPrivate={keepsPrivate} onChange={setKeepsPrivate} />;
}
