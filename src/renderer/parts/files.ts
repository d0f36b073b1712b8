import { useEffect, useState } from 'react';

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

/** An address under which an element can show or play the content. */
export function useObjectUrl(content: Blob): string | undefined {
  const [made, setMade] = useState<{ content: Blob; url: string }>();
  useEffect(() => {
    const url = URL.createObjectURL(content);
    setMade({ content, url });
    return () => URL.revokeObjectURL(url);
  }, [content]);
  return made?.content === content ? made.url : undefined;
}
