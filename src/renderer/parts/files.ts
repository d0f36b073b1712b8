import { useEffect, useRef, type RefObject } from 'react';

/** The browser must have begun to read the file by then. */
const KEEP_MS = 60_000;

/** Hands the owner a file. A browser downloads it, and the window asks where to put it. */
export function saveFile(name: string, content: Blob): void {
  const link = document.createElement('a');
  link.href = URL.createObjectURL(content);
  link.download = name;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), KEEP_MS);
}

export function withoutExtension(name: string): string {
  return name.replace(/(?<=.)\.\w+$/, '');
}

/** The `ref` of an element that is to show or play this file. */
export function useSource<Element extends HTMLElement>(file: Blob): RefObject<Element | null> {
  const element = useRef<Element>(null);
  useEffect(() => {
    const url = URL.createObjectURL(file);
    element.current?.setAttribute('src', url);
    return () => URL.revokeObjectURL(url);
  }, [file]);
  return element;
}
