import { memo, type ReactNode } from 'react';
import ReactMarkdown, { type Components } from 'react-markdown';
import remarkGfm from 'remark-gfm';
import { Boundary } from '../parts/boundary.tsx';
import { CodeBlock } from '../parts/copy.tsx';

const PLUGINS = [remarkGfm];

function Heading({ children }: { children?: ReactNode }): ReactNode {
  return <h2>{children}</h2>;
}

// The library leaves HTML as text. Here links and images become text too, so that nothing that a
// model writes can load or lead anywhere.
const COMPONENTS: Components = {
  a: ({ children, href = '' }) => (
    <>
      {children}
      {href !== '' &&
        !href.startsWith('#') &&
        !(typeof children === 'string' && href.endsWith(children)) && (
          <span className="muted"> ({href})</span>
        )}
    </>
  ),
  img: ({ alt = '', src = '' }) => <span className="muted">[Image: {`${alt} ${src}`.trim()}]</span>,
  input: ({ checked }) => (checked ? '☑' : '☐'),
  pre({ node }) {
    const code = node?.children.find((child) => child.type === 'element');
    const text =
      code?.children.map((child) => (child.type === 'text' ? child.value : '')).join('') ?? '';
    const language = /language-(\S+)/.exec(String(code?.properties.className ?? ''))?.[1];
    return <CodeBlock label={language ?? 'Code'} text={text.replace(/\n$/, '')} />;
  },
  h1: Heading,
  h2: Heading,
  h3: Heading,
  h4: Heading,
  h5: Heading,
  h6: Heading,
};

export const Markdown = memo(function Markdown({ text }: { text: string }): ReactNode {
  return (
    <div className="answer">
      {/* Quotes that are nested thousands deep overflow the parser's stack. */}
      <Boundary fallback={() => <p>{text}</p>}>
        <ReactMarkdown remarkPlugins={PLUGINS} components={COMPONENTS}>
          {text}
        </ReactMarkdown>
      </Boundary>
    </div>
  );
});
