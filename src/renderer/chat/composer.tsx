import { useEffect, useRef, type ReactNode } from 'react';
import { Form } from '../parts/inputs.tsx';
import { ask, stopAnswer, useChat } from './conversation.ts';

/** Without a model, nothing can be sent. */
export function Composer({ model }: { model: string | undefined }): ReactNode {
  const { draft, answering, openId, isAsking } = useChat();
  const field = useRef<HTMLTextAreaElement>(null);
  useEffect(() => field.current?.focus(), [openId]);
  const canSend = draft.trim() !== '' && !answering && !isAsking && model !== undefined;
  const send = async (): Promise<void> => {
    if (!canSend) return;
    useChat.setState({ draft: '' });
    // The first line's indentation is part of the text, as in pasted code.
    const isTaken = await ask(model, draft.replace(/^\s*\n/, '').trimEnd());
    if (!isTaken) useChat.setState((now) => ({ draft: draft + now.draft }));
  };
  return (
    <Form className="composer row bottom" onSubmit={() => void send()}>
      <textarea
        ref={field}
        className="grow"
        aria-label="Message"
        placeholder={model === undefined ? 'Add a language model to go on' : 'Write a message'}
        value={draft}
        onChange={({ target }) => useChat.setState({ draft: target.value })}
        onKeyDown={(event) => {
          if (event.key !== 'Enter' || event.shiftKey || event.nativeEvent.isComposing) return;
          event.preventDefault();
          void send();
        }}
      />
      {answering ? (
        <button
          key="stop"
          type="button"
          title="Stop (Esc)"
          // The second half of a double click on Send lands here.
          onClick={({ detail: clicks }) => clicks < 2 && stopAnswer()}
        >
          Stop
        </button>
      ) : (
        <button key="send" className="primary" title="Send (Enter)" disabled={!canSend}>
          Send
        </button>
      )}
    </Form>
  );
}
