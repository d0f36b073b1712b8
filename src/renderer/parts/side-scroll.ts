import { useCallback, useState, type RefCallback } from 'react';

/** Whether an element scrolls sideways, and so needs to be a stop for Tab; and its ref. */
export function useSideScroll(): [boolean, RefCallback<HTMLElement>] {
  const [isScrolling, setScrolling] = useState(false);
  const watch = useCallback((element: HTMLElement) => {
    const observer = new ResizeObserver(() =>
      setScrolling(element.scrollWidth > element.clientWidth),
    );
    for (const watched of [element, ...element.children]) observer.observe(watched);
    return () => observer.disconnect();
  }, []);
  return [isScrolling, watch];
}
