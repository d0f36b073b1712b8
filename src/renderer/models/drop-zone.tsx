import { useEffect, useState, type ReactNode } from 'react';
import { goTo } from '../navigation.ts';
import { Icon } from '../parts/icon.tsx';
import { addDropped } from './add-files.ts';

/** Makes the whole window a place to drop a model. */
export function DropZone(): ReactNode {
  // Entering and leaving are reported for every element that the pointer crosses.
  const [depth, setDepth] = useState(0);
  useEffect(() => {
    const mounted = new AbortController();
    const on = (
      type: 'dragenter' | 'dragover' | 'dragleave' | 'drop',
      handle?: (transfer: DataTransfer) => void,
    ): void => {
      const listener = (event: DragEvent): void => {
        if (!event.dataTransfer?.types.includes('Files')) return;
        event.preventDefault();
        handle?.(event.dataTransfer);
      };
      addEventListener(type, listener, { signal: mounted.signal });
    };
    on('dragenter', () => setDepth((entered) => entered + 1));
    on('dragleave', () => setDepth((entered) => Math.max(entered - 1, 0)));
    on('dragover');
    on('drop', (transfer) => {
      setDepth(0);
      goTo({ screen: 'models' });
      addDropped(transfer);
    });
    return () => mounted.abort();
  }, []);
  if (depth === 0) return null;
  return (
    <div className="drop-cover empty">
      <Icon name="drop" />
      <h2>Drop to add</h2>
      <p>What you add from this PC stays private until you share it.</p>
    </div>
  );
}
