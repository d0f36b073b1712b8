import { useEffect } from 'react';
import { desktop } from './bridge.ts';

/** Has a browser ask before a reload or a closed tab ends something. Electron would refuse to close, unasked. */
export function useWarningBeforeLeaving(isAtWork: boolean): void {
  useEffect(() => {
    if (!isAtWork || desktop) return undefined;
    const warn = (event: Event): void => event.preventDefault();
    addEventListener('beforeunload', warn);
    return () => removeEventListener('beforeunload', warn);
  }, [isAtWork]);
}
