/** As an element's `ref`, scrolls it into view when it appears. */
export function reveal(element: Element | null): void {
  element?.scrollIntoView({ block: 'nearest' });
}
