const controlOf = ({ target }: Event): Element | null =>
  target instanceof Element ? target.closest('button, label, input, summary') : null;

/** A first click often moves things. The second of a double click must not press what has moved under it. */
export function dropStrayClicks(): void {
  let first: Element | null = null;
  let isStray = false;
  const press = (event: MouseEvent): void => {
    if (event.detail < 2) first = controlOf(event);
    isStray = event.detail >= 2 && controlOf(event) !== first;
    if (isStray) event.preventDefault();
  };
  const click = (event: MouseEvent): void => {
    if (!isStray || event.detail < 2) return;
    event.preventDefault();
    event.stopPropagation();
  };
  addEventListener('mousedown', press, true);
  addEventListener('click', click, true);
}
