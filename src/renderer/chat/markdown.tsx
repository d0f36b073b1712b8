import type { List, Nodes, Parents, Table } from 'mdast';
import { createElement, Fragment, memo, type ReactNode } from 'react';
import { greatest } from '../../shared/lists.ts';
import { CodeBlock } from '../parts/copy.tsx';
import { Boundary } from '../parts/layout.tsx';
import { endOf, isBlockMarkup, isInlineMarkup, parseMarkdown, startOf } from './markup.ts';

const INLINE_TAGS: Partial<Record<Nodes['type'], string>> = {
  emphasis: 'em',
  strong: 'strong',
  delete: 'del',
};

/** Where a block stands. All text is cut from `source`, so that the parser can change none. */
interface Place {
  readonly source: string;
  readonly quoteDepth: number;
  /** The width of the indentation and the quote marks that each of its lines starts with. */
  readonly margin: number;
  readonly isCell?: boolean;
}

const joined = (parts: readonly ReactNode[]): ReactNode => createElement(Fragment, null, ...parts);

function textOf({ source, quoteDepth, margin, isCell }: Place, from: number, to: number): string {
  const text = source.slice(from, to);
  if (isCell) return text.replaceAll('\\|', '|');
  const lineStart = new RegExp(`\\n((?:[ \\t]*>){0,${quoteDepth}})([ \\t]*)`, 'g');
  return text.replace(
    lineStart,
    (_, marks: string, indent: string) => `\n${indent.slice(Math.max(margin - marks.length, 0))}`,
  );
}

// Links and images are text, so that nothing that a model writes can load or lead anywhere.
function drawSpan(place: Place, node: Nodes): ReactNode {
  const [start, end] = [startOf(node), endOf(node)];
  const written = textOf(place, start, end);
  if (node.type === 'inlineCode') return <code>{node.value}</code>;
  if (node.type === 'link' || node.type === 'image') {
    const middle = place.source.lastIndexOf('](', end - 2);
    const target = textOf(place, middle + 2, end - 1);
    if (node.type === 'image')
      return (
        <span className="muted">
          [Image: {`${textOf(place, start + 2, middle)} ${target}`.trim()}]
        </span>
      );
    if (written === `[${target}](${target})`) return target;
    return joined([
      drawText(place, node, start + 1, middle),
      <span className="muted"> ({target})</span>,
    ]);
  }
  const markLength = node.type === 'emphasis' ? 1 : 2;
  const text = drawText(place, node, start + markLength, end - markLength);
  return createElement(INLINE_TAGS[node.type] ?? 'span', null, text);
}

/** The source between two offsets, with those of `parent`'s spans drawn that are markup. */
function drawText(place: Place, parent: Nodes, from: number, to: number): ReactNode {
  const { source } = place;
  const parts: ReactNode[] = [];
  let drawnTo = from;
  const visit = (node: Nodes): void => {
    const [start, end] = [startOf(node), endOf(node)];
    const span = {
      before: source.slice(Math.max(start - 3, from), start),
      written: source.slice(start, end),
      after: source.slice(end, Math.min(end + 3, to)),
    };
    if (node !== parent && start >= drawnTo && end <= to && isInlineMarkup(node, span)) {
      parts.push(textOf(place, drawnTo, start), drawSpan(place, node));
      drawnTo = end;
    } else if ('children' in node) node.children.forEach(visit);
  };
  visit(parent);
  return joined([...parts, textOf(place, drawnTo, to)]);
}

/** A row with more cells than the table has columns is shown whole: one of its bars is text. */
function drawTable(place: Place, { children: rows, align }: Table): ReactNode {
  const columns = align?.length ?? 0;
  const [head, ...body] = rows.map((row, index) => {
    const Cell = index === 0 ? 'th' : 'td';
    if (row.children.length > columns) {
      return (
        <tr>
          <Cell colSpan={columns}>{textOf(place, startOf(row), endOf(row))}</Cell>
        </tr>
      );
    }
    const cells = Array.from({ length: columns }, (_, column) => {
      const cell = row.children[column] ?? { type: 'tableCell', children: [] };
      const written = place.source.slice(startOf(cell), endOf(cell));
      const from = startOf(cell) + written.search(/[^\s|]|$/);
      const to =
        startOf(cell) +
        written
          .trimEnd()
          .replace(/(?<!\\)\|$/, '')
          .trimEnd().length;
      return (
        <Cell style={{ textAlign: align?.[column] ?? undefined }}>
          {drawText({ ...place, isCell: true }, cell, from, to)}
        </Cell>
      );
    });
    return <tr>{joined(cells)}</tr>;
  });
  return (
    <table>
      <thead>{head}</thead>
      <tbody>{joined(body)}</tbody>
    </table>
  );
}

/** Each item keeps the number that it was written with, and a plus stays a plus. */
function drawList(place: Place, { children: items, ordered }: List): ReactNode {
  const markers = items.map(
    (item) => /^\s*(\d+[.)]|\+)/.exec(place.source.slice(startOf(item), endOf(item)))?.[1],
  );
  const drawn = items.map((item, index) => (
    <li data-marker={markers[index]}>{drawBlocks(place, item)}</li>
  ));
  if (!ordered) return <ul>{joined(drawn)}</ul>;
  const width = greatest(markers.map((marker = '') => marker.length));
  return <ol style={{ paddingLeft: `${width + 1}ch` }}>{joined(drawn)}</ol>;
}

function drawBlock(outer: Place, node: Nodes, isItemStart: boolean): ReactNode {
  const place = { ...outer, margin: (node.position?.start.column ?? 1) - 1 };
  const [start, end] = [startOf(node), endOf(node)];
  const written = place.source.slice(start, end);
  const asWritten = (): ReactNode => <p>{textOf(place, start, end)}</p>;
  if (!isBlockMarkup(node, written)) return asWritten();
  switch (node.type) {
    case 'paragraph': {
      const box = (isItemStart ? /^\[[ xX]\](?=\s)/.exec(written)?.[0] : undefined) ?? '';
      return (
        <p>
          {box && (box === '[ ]' ? '☐' : '☑')}
          {drawText(place, node, start + box.length, end)}
        </p>
      );
    }
    case 'heading': {
      const [, marks = '', text = ''] = /^(#{1,6}[ \t]+)?([^\n]*)/.exec(written) ?? [];
      const from = start + marks.length;
      return <h2>{drawText(place, node, from, from + text.length)}</h2>;
    }
    case 'code':
      return (
        <CodeBlock label={[node.lang ?? 'Code', node.meta].join(' ').trim()} text={node.value} />
      );
    case 'blockquote':
      return (
        <blockquote>{drawBlocks({ ...place, quoteDepth: place.quoteDepth + 1 }, node)}</blockquote>
      );
    case 'list':
      return drawList(place, node);
    case 'table':
      return drawTable(place, node);
    case 'thematicBreak':
      return <hr />;
    default:
      return asWritten();
  }
}

function drawBlocks(place: Place, { type, children }: Parents): ReactNode {
  return joined(
    children.map((node, index) => drawBlock(place, node, type === 'listItem' && index === 0)),
  );
}

function Blocks({ text }: { text: string }): ReactNode {
  // The parser's offsets don't count a byte-order mark.
  const source = text.replace(/^\uFEFF+/, '').replace(/\r\n?/g, '\n');
  return drawBlocks({ source, quoteDepth: 0, margin: 0 }, parseMarkdown(source));
}

export const Markdown = memo(function Markdown({ text }: { text: string }): ReactNode {
  return (
    <div className="answer">
      {/* Quotes that are nested thousands deep overflow the parser's stack. */}
      <Boundary fallback={() => <p>{text}</p>}>
        <Blocks text={text} />
      </Boundary>
    </div>
  );
});
