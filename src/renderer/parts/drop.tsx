import { useEffect, useEffectEvent, useState, type ReactNode, type RefObject } from 'react';
import { pickedByDrop, type Picked } from '../host/picked.ts';
import './drop.css';
import { Icon } from './icon.tsx';

export interface DropTarget {
  /** What is shown while files are held over it. */
  readonly title: string;
  readonly hint: string;
  /** Whether it also takes files that look like a model's, such as a config.json. */
  readonly takesAll?: boolean;
  /** Says whether it took them. */
  readonly onDrop: (picked: Picked) => boolean;
}

/** By their elements. The open screen's own target stands under the body. */
const targets = new WeakMap<Element, DropTarget>();

/** Has the open screen, or one element of it, take what is dropped. A model is still added as one. */
export function useDropTarget(
  target: DropTarget | undefined,
  within?: RefObject<Element | null>,
): void {
  useEffect(() => {
    const element = within ? within.current : document.body;
    if (!target || !element) return undefined;
    targets.set(element, target);
    return () => void targets.delete(element);
  });
}

/** Takes the files that are pasted anywhere on the open screen. Text is pasted as usual. */
export function usePastedFiles(onPaste: (files: [File, ...File[]]) => void): void {
  const paste = useEffectEvent((event: ClipboardEvent) => {
    const [first, ...others] = event.clipboardData?.files ?? [];
    // Word and Excel put a picture of the copied text beside the text.
    const isText = event.clipboardData?.types.includes('text/plain') === true;
    const isTyping = event.target instanceof Element && event.target.matches('input, textarea');
    if (!first || (isText && isTyping) || document.querySelector('dialog[open]')) return;
    event.preventDefault();
    onPaste([first, ...others]);
  });
  useEffect(() => {
    const listener = (event: ClipboardEvent): void => paste(event);
    addEventListener('paste', listener);
    return () => removeEventListener('paste', listener);
  }, []);
}

function targetElementAt(event: DragEvent): Element | undefined {
  return event.composedPath().find((node): node is Element => targets.has(node as Element));
}

interface DropZoneProperties extends Omit<DropTarget, 'onDrop'> {
  /** Gets every drop, with the target that it fell on. */
  readonly onDrop: (picked: Picked, target: DropTarget | undefined) => void;
}

/** Makes the whole window a place to drop files, and says what a drop would do. */
export function DropZone({ onDrop, ...otherwise }: DropZoneProperties): ReactNode {
  // Entering and leaving are reported for every element that the pointer crosses.
  const [depth, setDepth] = useState(0);
  const [under, setUnder] = useState<Element>();
  useEffect(() => {
    const mounted = new AbortController();
    const on = (
      type: 'dragenter' | 'dragover' | 'dragleave' | 'drop',
      handle: (element: Element | undefined, transfer: DataTransfer) => void,
    ): void => {
      const listener = (event: DragEvent): void => {
        if (!event.dataTransfer?.types.includes('Files')) return;
        event.preventDefault();
        handle(targetElementAt(event), event.dataTransfer);
      };
      addEventListener(type, listener, { signal: mounted.signal });
    };
    on('dragenter', () => setDepth((entered) => entered + 1));
    on('dragleave', () => setDepth((entered) => Math.max(entered - 1, 0)));
    on('dragover', setUnder);
    on('drop', (element, transfer) => {
      setDepth(0);
      setUnder(undefined);
      onDrop(pickedByDrop(transfer), element && targets.get(element));
    });
    return () => mounted.abort();
  }, [onDrop]);
  const shown = depth > 0 ? under : undefined;
  useEffect(() => {
    shown?.classList.add('under-drop');
    return () => shown?.classList.remove('under-drop');
  }, [shown]);
  if (depth === 0) return null;
  const { title, hint } = (under && targets.get(under)) ?? otherwise;
  return (
    <div className="drop-cover">
      <div className="row">
        <Icon name="drop" />
        <div>
          <h2>{title}</h2>
          <p>{hint}</p>
        </div>
      </div>
    </div>
  );
}
