import { useEffect, useState } from 'react';
import { ignore } from '../../shared/waiting.ts';
import { call } from '../host/bridge.ts';
import { useConnection } from '../host/connection.ts';

/** The stored key, which the status leaves out. It is read again whenever a status arrives. */
export function useApiKey(): string | null {
  const [key, setKey] = useState<string | null>(null);
  const connection = useConnection();
  useEffect(() => {
    let isLatest = true;
    call('config_get', {}).then((settings) => {
      if (isLatest) setKey(settings.api_key);
    }, ignore);
    return () => {
      isLatest = false;
    };
  }, [connection]);
  return key;
}
