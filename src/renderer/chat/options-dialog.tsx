import { useId, useState, type ReactNode } from 'react';
import { LONGEST_TITLE, type ChatOptions } from '../../shared/conversations.ts';
import { Dialog } from '../parts/dialog.tsx';
import { Form } from '../parts/inputs.tsx';
import { changeChat, useChat } from './conversation.ts';
import { EffortField } from './effort-field.tsx';

interface Properties {
  readonly model: string;
  readonly onClose: () => void;
}

export function OptionsDialog({ model, onClose }: Properties): ReactNode {
  const chat = useChat(({ stored, newChat }) => stored.open ?? newChat);
  const [{ title, options }] = useState(chat);
  const [effort, setEffort] = useState(options.reasoning_effort);
  const formId = useId();
  const keep = (form: FormData): void => {
    const text = (name: string): string => (form.get(name) as string).trim();
    const number = (name: string): number | undefined =>
      text(name) === '' ? undefined : Number(text(name));
    const typed: ChatOptions = {
      system: text('system') || undefined,
      temperature: number('temperature'),
      max_tokens: number('length'),
      reasoning_effort: effort,
    };
    // Only what was changed here, since another tab may have changed the rest meanwhile.
    const changed = Object.entries(typed).filter(([key, value]) => value !== options[key]);
    changeChat({
      ...(text('title') !== title && text('title') !== '' && { title: text('title') }),
      options: { ...chat.options, ...Object.fromEntries(changed) },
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
        <EffortField model={model} value={effort} onChange={setEffort} />
      </Form>
    </Dialog>
  );
}
