import { useId, useState, type ReactNode } from 'react';
import { useChat } from '../chat/conversation.ts';
import { call } from '../host/bridge.ts';
import { refreshStatus } from '../host/connection.ts';
import { useTask } from '../host/task.ts';
import { goTo } from '../navigation.ts';
import { Dialog } from '../parts/dialog.tsx';
import { Form } from '../parts/form.tsx';
import { TaskReport } from '../parts/task-report.tsx';

function RenameDialog({ name, onClose }: { name: string; onClose: () => void }): ReactNode {
  const formId = useId();
  const { state, isRunning, start } = useTask();
  const [text, setText] = useState(name);
  const rename = (): void =>
    start(async () => {
      const renamed = await call('rename', { model: name, name: text.trim() });
      if (useChat.getState().model === name) useChat.setState({ model: renamed.name });
      await refreshStatus();
      goTo({ screen: 'models', model: renamed.name });
      onClose();
    });
  const actions = (
    <>
      <button onClick={onClose}>Cancel</button>
      <button className="primary" form={formId} disabled={isRunning || text.trim() === ''}>
        Rename
      </button>
    </>
  );
  return (
    <Dialog title={`Rename ${name}`} onClose={onClose} actions={actions}>
      <Form id={formId} className="stack" onSubmit={rename}>
        <label className="field">
          Name
          <input
            data-autofocus
            value={text}
            spellCheck={false}
            onFocus={({ target }) => target.select()}
            onChange={({ target }) => setText(target.value)}
          />
        </label>
        <p className="small muted">
          Your chats follow. Programs that use the API must ask for the new name.
        </p>
        <TaskReport state={state} />
      </Form>
    </Dialog>
  );
}

export function RenameButton({ name }: { name: string }): ReactNode {
  const [isOpen, setOpen] = useState(false);
  return (
    <>
      <button onClick={() => setOpen(true)}>Rename</button>
      {isOpen && <RenameDialog name={name} onClose={() => setOpen(false)} />}
    </>
  );
}
