import { useConnection } from '../host/connection.ts';
import { addSample } from './imports.ts';

/** Adds and runs the sample, once for each home: an owner who removes it doesn't get it back. */
export function showSampleAtFirstStart(): void {
  const stopListening = useConnection.subscribe((connection) => {
    if (connection.state !== 'connected') return;
    stopListening();
    const { id, models } = connection.status;
    const key = `started:${id}`;
    if (models.length === 0 && localStorage.getItem(key) === null) addSample();
    localStorage.setItem(key, 'yes');
  });
}
