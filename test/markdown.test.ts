import fc from 'fast-check';
import { createElement } from 'react';
import { renderToStaticMarkup } from 'react-dom/server';
import { expect, test } from 'vitest';
import { Markdown } from '../src/renderer/chat/markdown.tsx';

const SEEDED = { seed: 1, numRuns: 300 };
const ENTITIES: Record<string, string> = { lt: '<', gt: '>', quot: '"', '#x27': "'", amp: '&' };

const htmlOf = (text: string) =>
  renderToStaticMarkup(createElement(Markdown, { text })).replace(/^<div[^>]*>|<\/div>$/g, '');

/** What a reader sees, with the markers of lists and without the words of a code block's frame. */
const seen = (text: string) =>
  htmlOf(text)
    .replace(/<button.*?<\/button>|(?<=clipped">)Code(?=<)/g, '')
    .replace(/<li data-marker="(.*?)">/g, '$1 ')
    .replace(/<[^>]*>/g, '')
    .replace(/&(lt|gt|quot|#x27|amp);/g, (_, name) => ENTITIES[name]!);

/** Each reads as written wherever it stands, and next to any other. */
const LITERALS = [
  ...['2*3*4', '2**3**4', 'a * b * c', 'a*b', '(a+b)*(c+d)*(e)', '5 *3* 2', '长*宽*高', 'x**2'],
  ...['*args, **kwargs', 'f(*a,**k)', 'char **argv', 'COUNT(*)', '/*note*/', '-*- coding -*-'],
  ...['*.txt', '*.*', '**/*.ts', 'src/**/test/**', 'C:\\Users\\_me\\*.txt', '\\\\server\\share\\'],
  ...['__init__', '__init__.py', '_private', '_id_', 'a_b_c', 'obj.__dict__', '___x___'],
  ...['\\(x_1 + y_1\\)', '\\[a\\]', '\\{1\\}', '\\d+\\.\\d+', '$5', '~5~', '~/a', 'a~~b~~c'],
  ...['&amp;', '&#65;', '?a=1&copy=2', '<b>', 'List<T>', '<!--x-->', '<http://a.b/c>', 'a<b'],
  ...['handlers[0](event)', 'm[i][j]', '[^1]', 'www.a.b/_x_', 'http://a.b/%C3%A4_(c)', 'me@a.b'],
];

test.each([
  ...LITERALS,
  'def f(x):\n    if x:\n        return  1',
  'make \\\n  all',
  'one\ntwo',
  '[1]: http://a.b "Title"',
  '[^1]: A note',
  '<div>\n  <p>x</p>\n</div>',
  '>>> print(1)',
  '>= 5',
  '> 5',
  '* * * * *',
  '* * * * * backup.sh',
  '12\n30\n---',
  '- 5',
  '*',
  '#',
])('%j is one paragraph, as it was written', (text) => {
  expect(htmlOf(text)).toMatch(/^<p>[^<]*<\/p>$/);
  expect(seen(text)).toBe(text);
});

test.each([
  ['**bold**, *slanted*, ~~gone~~.', '<strong>bold</strong>, <em>slanted</em>, <del>gone</del>.'],
  ['***both*** (_two words_)', '<em><strong>both</strong></em> (<em>two words</em>)'],
  ['**Note:** `a*b*c`', '<strong>Note:</strong> <code>a*b*c</code>'],
  ['**2*3*4** is **24**.', '<strong>2*3*4</strong> is <strong>24</strong>.'],
  ['**__init__** in **C:\\**', '<strong>__init__</strong> in <strong>C:\\</strong>'],
  ['**yes**/**no**, **R**ed', '<strong>yes</strong>/<strong>no</strong>, <strong>R</strong>ed'],
  ['*Well,* she said, *wait...*', '<em>Well,</em> she said, <em>wait...</em>'],
  ['这是**重点**内容', '这是<strong>重点</strong>内容'],
  ['[*a*](ä.md#b "c")', '<em>a</em><span class="muted"> (ä.md#b &quot;c&quot;)</span>'],
  ['[a](javascript:b)', 'a<span class="muted"> (javascript:b)</span>'],
  ['[http://a.b](http://a.b)', 'http://a.b'],
  ['![a_b](c.png)', '<span class="muted">[Image: a_b c.png]</span>'],
])('%j is drawn', (text, html) => {
  expect(htmlOf(text)).toBe(`<p>${html}</p>`);
});

test.each([
  ['## C# and *F#*', '<h2>C# and <em>F#</em></h2>'],
  ['Title\n===\n\n---', '<h2>Title</h2><hr/>'],
  ['> a\n>   b', '<blockquote><p>a\n  b</p></blockquote>'],
  [
    '- a\n  b\n  * [x] **c**',
    '<ul><li><p>a\nb</p><ul><li><p>☑ <strong>c</strong></p></li></ul></li></ul>',
  ],
  [
    '| a | b |\n|-|-|\n| *c* | `d\\|e` f\\|g |\n| |x| | y |',
    '<table><thead><tr><th>a</th><th>b</th></tr></thead><tbody><tr><td><em>c</em></td><td><code>d|e</code> f|g</td></tr><tr><td colSpan="2">| |x| | y |</td></tr></tbody></table>',
  ],
])('the block %j is drawn', (text, html) => {
  expect(htmlOf(text)).toBe(html);
});

test('lists keep their numbers and signs, and code all that follows its fence', () => {
  expect(seen('1969. a\n1989. b\n007. c\n\n3) d\n\n+ e')).toBe('1969. a1989. b007. c3) d+ e');
  expect(seen('```py title="a"\n  x = "\\*&amp;"\n```')).toBe('py title="a"  x = "\\*&amp;"');
});

test('literals read as written in every kind of block, and the markup between them is drawn', () => {
  const literal = fc.constantFrom(...LITERALS);
  const marked = fc.constantFrom(['**', 'strong'], ['*', 'em'], ['~~', 'del'], ['`', 'code']);
  const frame = fc.constantFrom('', '## ', '> ', '- ', '- a\n\n  > ', '| a |\n|-|\n| ');
  const literals = fc.array(literal, { maxLength: 4 }).map((list) => ['so', ...list].join(' '));
  fc.assert(
    fc.property(frame, literals, marked, literals, (start, left, [mark, tag], right) => {
      const text = `${start}${left} ${mark}the word${mark} ${right}`;
      expect(seen(text).replace(/^a/, '')).toBe(`${left} the word ${right}`);
      expect(htmlOf(text).match(/<(strong|em|del|code)>.*<\/\1>/g)).toEqual([
        `<${tag}>the word</${tag}>`,
      ]);
    }),
    SEEDED,
  );
});

test('of any text, only the signs of markup can go, and nothing can load or lead anywhere', () => {
  const piece = fc.constantFrom(
    ...'ab7é长\\&;<>/.,:"()[]!*_~#|=+-`'.split(''),
    ...[' ', ' ', '\n', '\n', '\n\n', '\t', '    ', '**', '```', '&lt;', '1. ', '- ', '> ', '# '],
    ...['](a.b)', '[a]: ', '\n|-|-|\n', '\n---\n', '<a b>', 'www.a.b'],
  );
  fc.assert(
    fc.property(fc.array(piece, { maxLength: 30, size: 'max' }), (pieces) => {
      const text = pieces.join('');
      // In a table, a backslash before a bar is markup.
      const signs = text.includes('\\|') ? /[\\\s*_~#|=:>`!()[\]-]/g : /[\s*_~#|=:>`!()[\]-]/g;
      const kept = (some: string) => some.replaceAll('Image:', '').replace(signs, '');
      expect(kept(seen(text))).toBe(kept(text));
      expect(htmlOf(text)).not.toMatch(/<(a|img|b)\b/);
    }),
    SEEDED,
  );
});
