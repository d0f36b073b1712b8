import { useState, type ReactNode } from 'react';
import { Form } from '../parts/form.tsx';

interface Properties {
  readonly onSend: (text: string) => void;
  /** Given while an answer is being made. */
  readonly onStop: (() => void) | undefined;
}

export function Composer({ onSend, onStop }: Properties): ReactNode {
  const [text, setText] = useState('');
  const canSend = text.trim() !== '' && !onStop;
  const send = (): void => {
    if (!canSend) return;
    onSend(text.trim());
    setText('');
  };
  return (
    <Form className="composer row bottom" onSubmit={send}>
      <textarea
        className="grow"
        aria-label="Message"
        placeholder="Write a message. Enter sends it; Shift+Enter starts a new line."
        value={text}
        onChange={({ target }) => setText(target.value)}
        onKeyDown={(event) => {
          if (event.key !== 'Enter' || event.shiftKey || event.nativeEvent.isComposing) return;
          event.preventDefault();
          send();
        }}
      />
      {onStop && (
        <button type="button" onClick={onStop}>
          Stop
        </button>
      )}
      <button className="primary" disabled={!canSend}>
        Send
      </button>
    </Form>
  );
}
