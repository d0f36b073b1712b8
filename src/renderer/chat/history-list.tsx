import type { ReactNode } from 'react';
import { ConfirmButton } from '../parts/confirm-button.tsx';
import { Icon } from '../parts/icon.tsx';
import { formatMoment } from '../parts/words.ts';
import { deleteChat, openChat, startNewChat, useChat } from './conversation.ts';

export function HistoryList(): ReactNode {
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
