// Models write Markdown, but they don't escape what only looks like it: 2*3*4, *.txt, __init__.
// So the parser only proposes. Markup counts where it stands as a writer would put it, and all
// else is shown as it was written.
import type { Nodes, Root } from 'mdast';
import remarkGfm from 'remark-gfm';
import remarkParse from 'remark-parse';
import { unified } from 'unified';

/** These would drop a backslash, rewrite `&amp;`, hide a line, or swallow the markup near them. */
const UNREAD_CONSTRUCTS = [
  ...['characterEscape', 'hardBreakEscape', 'characterReference', 'htmlFlow', 'htmlText'],
  ...['definition', 'gfmFootnoteDefinition', 'tasklistCheck'],
  ...['autolink', 'wwwAutolink', 'protocolAutolink', 'emailAutolink'],
];

const parser = unified()
  .use(remarkParse)
  .data('micromarkExtensions', [{ disable: { null: UNREAD_CONSTRUCTS } }])
  .use(remarkGfm, { singleTilde: false });

export function parseMarkdown(source: string): Root {
  return parser.parse(source);
}

export const startOf = (node: Nodes): number => node.position?.start.offset ?? 0;
export const endOf = (node: Nodes): number => node.position?.end.offset ?? 0;

const OPENS =
  /(?:^|[\s\p{Ps}\p{Pi}"'—–…¿¡，。：；、！？]|\p{L}-|\p{Extended_Pictographic}\uFE0F?|\*\/)$/u;
const CLOSES = /^(?:$|[\s\p{Pe}\p{Pf}"'’—–…，。：；、！？]|[.,:;!?](?![\p{L}\p{N}])|-\p{L}|\/\*)/u;
/** Bold text stands between the letters of these scripts. A single star there is a product. */
const UNSPACED = /[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Hangul}\p{sc=Thai}ー]/u;
const LETTER = /\p{L}/u;

/** A span of inline markup, with a few characters from either side. */
export interface Span {
  readonly before: string;
  readonly written: string;
  readonly after: string;
}

function isEmphasis({ before, written, after }: Span, markLength: number): boolean {
  const inner = written.slice(markLength, -markLength);
  const standsAlone = OPENS.test(before) && CLOSES.test(after);
  // One word between underscores is a name.
  if (written.startsWith('_')) return standsAlone && /^[^_]+\s[^_]+$/.test(inner);
  // The stars of a file pattern, or of a call such as f(*args).
  const isUnpacking = before.endsWith('(') && /^\w+[,)]/.test(inner) && !after.startsWith(')');
  if (isUnpacking || /^[/\\].*[/\\]$|\s.*[/\\]$/s.test(inner)) return false;
  if (markLength === 1) {
    const isPattern = /^(?!\.\.\.)[.,/\\)\]=+-]|[/\\([]\.?$/.test(inner);
    return standsAlone && !isPattern && LETTER.test(inner);
  }
  const opens = OPENS.test(before) || /[.:!?=$]$/.test(before) || UNSPACED.test(before.slice(-1));
  const closes = CLOSES.test(after) || /^[.,:;!?%°(]/.test(after) || UNSPACED.test(after.charAt(0));
  const startsWord = /^\p{L}+$/u.test(inner) && /^[\p{L}/]/u.test(after);
  return opens && (closes || startsWord);
}

/** Whether the parser's reading of an inline span is the one that its writer meant. */
export function isInlineMarkup(node: Nodes, span: Span): boolean {
  switch (node.type) {
    case 'emphasis':
      return isEmphasis(span, 1);
    case 'strong':
    case 'delete':
      return isEmphasis(span, 2);
    case 'link':
    case 'image':
      // Not a call, as in handlers[0](event). What has no position was found in plain text.
      return !!node.position && !/[\w)\]\\]$/.test(span.before) && /^#|[./:]/.test(node.url);
    default:
      return node.type === 'inlineCode';
  }
}

/** The same for a block. */
export function isBlockMarkup(node: Nodes, written: string): boolean {
  switch (node.type) {
    case 'heading':
      // Not a sum with a line under it.
      return !written.includes('\n')
        ? node.children.length > 0
        : /^.*\p{L}.*\n[\s>]*(-{3,}|={3,})\s*$/u.test(written);
    case 'thematicBreak':
      // Not cron's five stars.
      return !/^(\S\s+){3}/.test(written);
    case 'blockquote':
      // Not >= 5, > 5 or Python's >>>.
      return /^>(?![>=])/.test(written) && LETTER.test(written);
    case 'list':
      // Not the signs of a sum, nor cron's stars before a command.
      return !!node.ordered || (LETTER.test(written) && !/^[*+-][ \t]+[*+-][ \t]/.test(written));
    default:
      return true;
  }
}
