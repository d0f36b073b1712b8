import { useCallback, useState, type ReactNode, type RefCallback } from 'react';

export interface Column<Row> {
  readonly title: string;
  readonly cell: (row: Row) => ReactNode;
  readonly isNumber?: boolean;
  /** For a column of buttons: only a screen reader gets its title. */
  readonly isUntitled?: boolean;
}

interface Properties<Row> {
  readonly columns: readonly Column<Row>[];
  readonly rows: readonly Row[];
  /** Needed where a cell has state, such as an open question, which must stay with its row. */
  readonly keyOf?: (row: Row) => string;
  /** Shown instead of a table without rows. */
  readonly whenEmpty: string;
}

export function Table<Row>({ columns, rows, keyOf, whenEmpty }: Properties<Row>): ReactNode {
  const [isScrolling, watchWidth] = useSideScroll();
  if (rows.length === 0) return <p className="muted">{whenEmpty}</p>;
  return (
    <div className="table" tabIndex={isScrolling ? 0 : undefined} ref={watchWidth}>
      <table>
        <thead>
          <tr>
            {columns.map(({ title, isNumber, isUntitled }) => (
              <th key={title} className={isNumber ? 'number' : undefined}>
                <span className={isUntitled ? 'unseen' : undefined}>{title}</span>
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          {rows.map((row, index) => (
            <tr key={keyOf?.(row) ?? index}>
              {columns.map(({ title, cell, isNumber }) => (
                <td key={title} className={isNumber ? 'number' : undefined}>
                  {cell(row)}
                </td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
    </div>
  );
}

/** Whether an element scrolls sideways, and so needs to be a stop for Tab; and its ref. */
function useSideScroll(): [boolean, RefCallback<HTMLElement>] {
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
