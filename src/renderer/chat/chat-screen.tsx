import { useEffect, useState, type ReactNode } from 'react';
import { shownAnswerOf } from '../../shared/conversations.ts';
import { uniqueBy } from '../../shared/lists.ts';
import { generatesText, type Status } from '../../shared/status.ts';
import { Starter } from '../models/catalogue.tsx';
import { ImportList } from '../models/import-list.tsx';
import { CodeBlock, CopyField } from '../parts/copy.tsx';
import { ConfirmButton, Dialog } from '../parts/dialog.tsx';
import { Icon, IconButton } from '../parts/icon.tsx';
import { Segmented } from '../parts/inputs.tsx';
import { ErrorNotice } from '../parts/task-report.tsx';
import { formatMoment } from '../parts/words.ts';
import { Compiles } from '../stages/compiles.tsx';
import './chat.css';
import { Composer } from './composer.tsx';
import {
  ask,
  askAgain,
  deleteChat,
  followChats,
  openChat,
  showAnswer,
  startNewChat,
  useChat,
} from './conversation.ts';
import { Exchange } from './exchange.tsx';
import { OptionsDialog } from './options-dialog.tsx';
import { LANGUAGES, snippetOf, type Language } from './snippets.ts';

interface ApiDialogProperties {
  readonly address: string;
  readonly model: string;
  readonly needsKey: boolean;
  readonly onClose: () => void;
}

export const FIRST_QUESTIONS = [
  'What is the capital of France?',
  'Write a short poem about the sea.',
  'Write a Python function that reverses a string.',
] as const;

function Beginning({ model, status }: { model: string | undefined; status: Status }): ReactNode {
  return (
    <div className="empty beginning">
      <Icon name="chat" />
      {model === undefined ? (
        <>
          <h2>Chat needs a language model</h2>
          <Starter status={status} />
        </>
      ) : (
        <>
          <h2>Ask {model} something</h2>
          {FIRST_QUESTIONS.map((question) => (
            <button key={question} className="pill" onClick={() => void ask(model, question)}>
              {question}
            </button>
          ))}
        </>
      )}
    </div>
  );
}

function Transcript({ model, status }: { model: string | undefined; status: Status }): ReactNode {
  const openId = useChat((chat) => chat.openId);
  const open = useChat(({ stored }) => stored.open);
  const answering = useChat((chat) => chat.answering);
  const last = (open?.turns.length ?? 0) - 1;
  return (
    // A new turn makes a new element, which starts at the newest text.
    <div
      key={`${openId ?? ''}/${last}`}
      className="so-far"
      role="log"
      aria-label="Conversation"
      tabIndex={0}
    >
      {openId === undefined && <Beginning model={model} status={status} />}
      {open && (
        <div className="turns">
          {open.turns.map((turn, index) => (
            <Exchange
              key={index}
              chatId={open.id}
              turn={turn}
              soFar={index === last ? answering : undefined}
              onShow={(answer) => showAnswer({ id: open.id, turn: index, answer })}
              onAskAgain={
                index === last && !answering && model !== undefined
                  ? () => askAgain({ id: open.id, model, turn: index })
                  : undefined
              }
            />
          ))}
        </div>
      )}
    </div>
  );
}

export function ChatScreen({ status }: { status: Status }): ReactNode {
  const picked = useChat((chat) => chat.model);
  const { open, open_error: openError, problem } = useChat(({ stored }) => stored);
  const refusal = useChat((chat) => chat.refusal);
  const [dialog, setDialog] = useState<'api' | 'options'>();
  useEffect(followChats, []);
  const all = uniqueBy([...status.models, ...(status.network?.models ?? [])], ({ name }) => name);
  const names = all.filter(generatesText).map(({ name }) => name);
  const lastTurn = open?.turns.at(-1);
  const used = lastTurn && shownAnswerOf(lastTurn).model;
  const loaded = status.routes.map(({ model }) => model);
  const model = [picked, used, ...loaded, ...names].find(
    (name) => name !== undefined && names.includes(name),
  );
  const chosen = all.find(({ name }) => name === model);
  // An adapter sees with its base's tower.
  const baseName = status.models.find(({ name }) => name === model)?.base?.name;
  const seer = all.find(({ name }) => name === baseName) ?? chosen;
  const takesPictures = seer?.tasks.includes('image-text-to-text') === true;
  const address = status.url === null ? undefined : `${status.url}/v1`;
  const close = (): void => setDialog(undefined);
  return (
    <div className="chat">
      <HistoryList />
      <div className="talk">
        <header className="row">
          <h1 className="grow">Chat</h1>
          {model !== undefined && (
            <>
              <select
                aria-label="Model"
                value={model}
                onChange={({ target }) => useChat.setState({ model: target.value })}
              >
                {names.map((name) => (
                  <option key={name} value={name}>
                    {name}
                  </option>
                ))}
              </select>
              <IconButton
                icon="settings"
                label="Options of this chat"
                onClick={() => setDialog('options')}
              />
            </>
          )}
        </header>
        {model === undefined && <ImportList />}
        {model !== undefined && <Compiles status={status} model={model} />}
        {problem && <ErrorNotice error={problem} />}
        {openError && <ErrorNotice error={openError} />}
        <Transcript model={model} status={status} />
        {refusal && <ErrorNotice error={refusal} />}
        <Composer model={model} takesPictures={takesPictures} />
        {address !== undefined && model !== undefined && (
          <p className="row small muted api">
            <span className="clipped">
              OpenAI-compatible API at <code className="address">{address}</code>
            </span>
            <button className="quiet" onClick={() => setDialog('api')}>
              <Icon name="code" />
              Show code
            </button>
          </p>
        )}
      </div>
      {dialog === 'api' && address && model && (
        <ApiDialog address={address} model={model} needsKey={status.needs_key} onClose={close} />
      )}
      {dialog === 'options' && model && <OptionsDialog model={model} onClose={close} />}
    </div>
  );
}

function ApiDialog({ address, model, needsKey, onClose }: ApiDialogProperties): ReactNode {
  const [language, setLanguage] = useState<Language>('python');
  return (
    <Dialog title="Use it from other programs" isWide onClose={onClose}>
      <p className="muted">
        Any OpenAI-compatible client works with this address,{' '}
        {needsKey ? 'and this PC’s API key.' : 'without a key.'}
      </p>
      <CopyField label="The API’s address" text={address} />
      <Segmented label="Language" options={LANGUAGES} value={language} onChange={setLanguage} />
      <CodeBlock label={LANGUAGES[language]} text={snippetOf(language, address, model, needsKey)} />
    </Dialog>
  );
}

function HistoryList(): ReactNode {
  const { history, unsaved_ids: unsavedIds } = useChat(({ stored }) => stored);
  const openId = useChat((chat) => chat.openId);
  return (
    <section className="history stack" aria-label="Earlier chats">
      <button title="New chat (Ctrl+Shift+O)" onClick={startNewChat}>
        <Icon name="plus" />
        New chat
      </button>
      {history.length === 0 ? (
        <p className="small muted">Your chats are kept here, on this PC.</p>
      ) : (
        <ul>
          {history.map(({ id, title, updated_at: updatedAt }) => (
            <li key={id}>
              <button
                aria-current={id === openId || undefined}
                title={title}
                onClick={() => openChat(id)}
              >
                <span className="clipped">{title}</span>{' '}
                {unsavedIds.includes(id) ? (
                  <span className="small warning">Not saved yet</span>
                ) : (
                  <span className="small muted">{formatMoment(updatedAt)}</span>
                )}
              </button>
              <ConfirmButton
                icon="trash"
                label="Delete"
                question="Delete this chat?"
                consequence={`“${title}” is removed from this PC for good.`}
                onConfirm={() => deleteChat(id)}
              />
            </li>
          ))}
        </ul>
      )}
    </section>
  );
}
