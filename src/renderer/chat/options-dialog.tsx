import { useId, type ReactNode } from 'react';
import { LONGEST_TITLE } from '../../shared/conversations.ts';
import { Dialog } from '../parts/dialog.tsx';
import { Form } from '../parts/form.tsx';
import { changeChat, useChat } from './conversation.ts';

export function OptionsDialog({ onClose }: { onClose: () => void }): ReactNode {
  const { title, options } = useChat(({ open }) => open);
  const formId = useId();
  const keep = (form: FormData): void => {
    const text = (name: string): string => (form.get(name) as string).trim();
    const number = (name: string): number | undefined =>
      text(name) === '' ? undefined : Number(text(name));
    changeChat({
      title: text('title') || title,
      options: {
        ...options,
        system: text('system'),
        temperature: number('temperature'),
        max_tokens: number('length'),
      },
    });
    onClose();
  };
  const actions = (
    <>
      <button onClick={onClose}>Cancel</button>
      <button className="primary" form={formId}>
        Save
      </button>
    </>
  );
  return (
    <Dialog title="Options of this chat" actions={actions} onClose={onClose}>
      <Form onSubmit={keep} id={formId} className="stack">
        <label className="field">
          Title
          <input
            name="title"
            data-autofocus
            maxLength={LONGEST_TITLE}
            placeholder="The first question"
            defaultValue={title}
          />
        </label>
        <label className="field">
          System prompt
          <textarea
            name="system"
            placeholder="How the model should behave"
            defaultValue={options.system}
          />
        </label>
        <div className="row">
          <label className="field grow">
            Temperature
            <input
              name="temperature"
              type="number"
              min={0}
              max={2}
              step="any"
              placeholder="The model’s own"
              defaultValue={options.temperature}
            />
          </label>
          <label className="field grow">
            Most tokens in an answer
            <input
              name="length"
              type="number"
              min={1}
              max={1e7}
              placeholder="No limit"
              defaultValue={options.max_tokens}
            />
          </label>
        </div>
      </Form>
    </Dialog>
  );
}
