import type { ReactNode } from 'react';
import type { ErrorBody } from '../../shared/errors.ts';
import { flagName } from '../../shared/settings.ts';
import { FIELDS } from '../settings/fields.ts';

interface Properties {
  readonly error: ErrorBody;
  /** What the error means for the owner. With a headline, it is shown as a warning and not an alarm. */
  readonly headline?: string;
}

/** The host's remedies name flags, and the owner of a window has no terminal open. */
function settingsNamedIn(remedy: string): string[] {
  const flags = new Set(remedy.match(/--[a-z-]+/g));
  return Object.entries(FIELDS).flatMap(([key, { label }]) => {
    const flag = flagName(key);
    // In a remedy, --name means a model's name and not the PC's.
    return key !== 'name' && flags.has(flag) ? [`${flag} is “${label}”`] : [];
  });
}

export function ErrorNotice({ error, headline }: Properties): ReactNode {
  const settings = settingsNamedIn(error.remedy);
  return (
    <div className={headline ? 'notice' : 'notice bad'} role={headline ? 'note' : 'alert'}>
      <code className="error-code">{error.code}</code>
      <strong>{headline ?? error.message}</strong>
      {headline && <p>{error.message}</p>}
      {error.remedy && <p>{error.remedy}</p>}
      {settings.length > 0 && <p className="small">In Settings, {settings.join('; ')}.</p>}
    </div>
  );
}
