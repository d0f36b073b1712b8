import type { ReactNode } from 'react';
import type { Status } from '../../shared/status.ts';
import { ImportList } from '../models/import-list.tsx';
import { STARTER_DESCRIPTION, StarterButton } from '../models/starter.tsx';
import { Icon } from '../parts/icon.tsx';
import { Composer } from './composer.tsx';
import { ask, useConversation } from './conversation.ts';
import { Exchange } from './exchange.tsx';
import './chat.css';

function NoModel(): ReactNode {
  return (
    <div className="screen chat">
      <h1>Chat</h1>
      <ImportList />
      <div className="empty grow">
        <Icon name="chat" />
        <h2>Chat needs a language model</h2>
        <p>{STARTER_DESCRIPTION}</p>
        <StarterButton />
      </div>
    </div>
  );
}

export function ChatScreen({ status }: { status: Status }): ReactNode {
  const { model: picked, turns } = useConversation();
  const names = status.models.filter(({ kind }) => kind === 'language').map(({ name }) => name);
  const model = names.find((name) => name === picked) ?? names[0];
  if (model === undefined) return <NoModel />;
  const task = turns.at(-1)?.task;
  const stop = task?.phase === 'running' ? task.cancel : undefined;
  return (
    <div className="screen chat">
      <header className="row">
        <h1 className="grow">Chat</h1>
        <select
          aria-label="Model"
          value={model}
          onChange={({ target }) => useConversation.setState({ model: target.value })}
        >
          {names.map((name) => (
            <option key={name} value={name}>
              {name}
            </option>
          ))}
        </select>
        <button
          disabled={turns.length === 0 || stop !== undefined}
          onClick={() => useConversation.setState({ turns: [] })}
        >
          New chat
        </button>
      </header>
      <div className="transcript card" role="log" aria-label="Conversation" tabIndex={0}>
        {turns.length === 0 ? (
          <div className="empty grow">
            <Icon name="chat" />
            <p>Ask {model} something. It is loaded with your first message.</p>
          </div>
        ) : (
          <div className="turns">
            {turns.map((turn, index) => (
              <Exchange key={index} turn={turn} />
            ))}
          </div>
        )}
      </div>
      <Composer onSend={(question) => ask(model, question)} onStop={stop} />
      {status.url !== null && (
        <p className="small muted">
          Other programs can use this model through the OpenAI-compatible API at{' '}
          <code className="address">{status.url}/v1</code>
        </p>
      )}
    </div>
  );
}
