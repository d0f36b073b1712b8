import { Fragment, useEffect, useRef, type ReactNode } from 'react';
import { create } from 'zustand';
import { startNewChat, stopAnswer } from './chat/conversation.ts';
import { addChosen } from './models/add-files.ts';
import { goTo, SCREEN_LINKS, usePlace } from './navigation.ts';
import { Dialog } from './parts/dialog.tsx';
import { FileInput } from './parts/inputs.tsx';

const KEYS = [
  ['Ctrl+1 to 8', 'Go to a screen'],
  ['Ctrl+O', 'Add a model from files'],
  ['Ctrl+Shift+O', 'Start a new chat'],
  ['Enter', 'Send a message'],
  ['Shift+Enter', 'Start a new line in it'],
  ['Ctrl+Enter', 'Run a task on the text that you are typing'],
  ['Esc', 'Stop an answer, or close a dialog'],
  ['Tab, Shift+Tab', 'Move between controls'],
  ['F1', 'Show this list'],
] as const;

const useHelp = create(() => ({ isShown: false }));

export function showShortcuts(): void {
  useHelp.setState({ isShown: true });
}

/** The keys that work on every screen, and their list. */
export function Shortcuts(): ReactNode {
  const { isShown } = useHelp();
  const files = useRef<HTMLInputElement>(null);
  useEffect(() => {
    const actionOf = (event: KeyboardEvent): (() => void) | undefined => {
      if (event.key === 'F1') return showShortcuts;
      if (event.key === 'Escape' && usePlace.getState().screen === 'chat') return stopAnswer;
      // AltGr is Ctrl+Alt, and types characters.
      if (!(event.ctrlKey || event.metaKey) || event.altKey) return undefined;
      // By position: a French keyboard has no digits without Shift.
      const link = SCREEN_LINKS.find((_, index) => event.code === `Digit${index + 1}`);
      if (link) return () => goTo({ screen: link.screen });
      const letter = /^[a-z]$/i.test(event.key) ? `Key${event.key.toUpperCase()}` : event.code;
      if (letter !== 'KeyO') return undefined;
      return event.shiftKey ? startNewChat : () => files.current?.click();
    };
    const onKey = (event: KeyboardEvent): void => {
      if (event.isComposing || document.querySelector('dialog[open]')) return;
      const action = actionOf(event);
      if (action) event.preventDefault();
      action?.();
    };
    addEventListener('keydown', onKey);
    return () => removeEventListener('keydown', onKey);
  }, []);
  return (
    <>
      <FileInput
        ref={files}
        picks="files"
        onPick={(chosen) => {
          goTo({ screen: 'models' });
          addChosen(chosen);
        }}
      />
      {isShown && (
        <Dialog title="Keyboard shortcuts" onClose={() => useHelp.setState({ isShown: false })}>
          <dl className="facts">
            {KEYS.map(([keys, effect]) => (
              <Fragment key={keys}>
                <dt>
                  <kbd>{keys}</kbd>
                </dt>
                <dd>{effect}</dd>
              </Fragment>
            ))}
          </dl>
        </Dialog>
      )}
    </>
  );
}
