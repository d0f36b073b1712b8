import type { ReactNode } from 'react';
import { Form } from '../parts/form.tsx';
import { ask, useChat } from './conversation.ts';

/** Without a model, nothing can be sent. */
export function Composer({ model }: { model: string | undefined }): ReactNode {
  const { draft, answering, open } = useChat();
  const canSend = draft.trim() !== '' && !answering && model !== undefined;
  const send = (): void => {
    if (!canSend) return;
    void ask(model, draft.trim());
    useChat.setState({ draft: '' });
  };
  return (
    <Form className="composer row bottom" onSubmit={send}>
      <textarea
        key={open.id}
        autoFocus
        className="grow"
        aria-label="Message"
        placeholder={model === undefined ? 'Add a language model to go on' : 'Write a message'}
        value={draft}
        onChange={({ target }) => useChat.setState({ draft: target.value })}
        onKeyDown={(event) => {
          if (event.key !== 'Enter' || event.shiftKey || event.nativeEvent.isComposing) return;
          event.preventDefault();
          send();
        }}
      />
      {answering ? (
        <button key="stop" type="button" title="Stop (Esc)" onClick={answering.stop}>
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
