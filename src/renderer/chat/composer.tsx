import { useEffect, useRef, type ReactNode } from 'react';
import { useDropTarget, usePastedFiles } from '../parts/drop.tsx';
import { IconButton } from '../parts/icon.tsx';
import { FileInput, Form } from '../parts/inputs.tsx';
import { ask, attach, stopAnswer, useChat } from './conversation.ts';
import { Attachments } from './pictures.tsx';

interface Properties {
  /** Without one, nothing can be sent. */
  readonly model: string | undefined;
  readonly takesPictures: boolean;
}

const isImage = ({ type }: File): boolean => type.startsWith('image/');

export function Composer({ model, takesPictures }: Properties): ReactNode {
  const { draft, attached, answering, openId, isAsking } = useChat();
  const field = useRef<HTMLTextAreaElement>(null);
  useEffect(() => field.current?.focus(), [openId]);
  const chooser = useRef<HTMLInputElement>(null);
  const add = (files: readonly File[]): void => {
    attach(files);
    field.current?.focus();
  };
  usePastedFiles(add);
  useDropTarget({
    title: takesPictures ? 'Drop pictures to ask about them' : 'Drop a model to add it',
    hint: takesPictures
      ? 'A model that is dropped here is added.'
      : 'This chat’s model takes no pictures.',
    onDrop({ entries, loose }) {
      const arePictures =
        loose.length > 0 && loose.length === entries.length && loose.some(isImage);
      if (arePictures) add(loose);
      return arePictures;
    },
  });
  const isBlind = attached.length > 0 && !takesPictures;
  const hasQuestion = draft.trim() !== '' || attached.length > 0;
  const canSend = hasQuestion && !isBlind && !answering && !isAsking && model !== undefined;
  const send = async (): Promise<void> => {
    if (!canSend) return;
    useChat.setState({ draft: '', attached: [] });
    // The first line's indentation is part of the text, as in pasted code.
    const question = draft.replace(/^\s*\n/, '').trimEnd();
    const files = attached.map(({ file }) => file);
    if (await ask(model, question, files)) return;
    useChat.setState((now) => ({
      draft: draft + now.draft,
      attached: [...attached, ...now.attached],
    }));
  };
  return (
    <Form className="composer" onSubmit={() => void send()}>
      <Attachments />
      {isBlind && model !== undefined && (
        <p className="small warning" role="alert">
          {model} takes only text. Choose a model that sees pictures, or remove them.
        </p>
      )}
      <div className="row bottom">
        {takesPictures && (
          <IconButton
            icon="attach"
            label="Attach pictures"
            onClick={() => chooser.current?.click()}
          />
        )}
        {takesPictures && <FileInput ref={chooser} picks="pictures" onPick={add} />}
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
      </div>
    </Form>
  );
}
