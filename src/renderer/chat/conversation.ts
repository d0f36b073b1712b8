import { create } from 'zustand';
import type { ChatResult } from '../../shared/bridge.ts';
import { call } from '../host/bridge.ts';
import { runTask, type TaskState } from '../host/task.ts';

export interface Turn {
  readonly question: string;
  readonly model: string;
  readonly answer: string;
  readonly task: TaskState;
  /** Missing while it is answered, and if it was stopped or failed. */
  readonly result?: ChatResult;
}

interface Conversation {
  /** The model that the owner picked. */
  readonly model?: string;
  readonly turns: readonly Turn[];
}

export const useConversation = create<Conversation>(() => ({ turns: [] }));

/** Must not be called, nor the turns cleared, while a question is being answered. */
export function ask(model: string, question: string): void {
  const earlier = useConversation.getState().turns;
  // Many templates demand that roles alternate, so a question without an answer is left out.
  const history = earlier
    .filter(({ answer }) => answer !== '')
    .flatMap((past) => [
      { role: 'user', content: past.question },
      { role: 'assistant', content: past.answer },
    ]);
  const messages = [...history, { role: 'user', content: question }];
  let turn: Turn = { question, model, answer: '', task: { phase: 'idle' } };
  const update = (changes: Partial<Turn>): void => {
    turn = { ...turn, ...changes };
    useConversation.setState({ turns: [...earlier, turn] });
  };
  void runTask(
    async ({ signal, onEvent }) => {
      const result = await call(
        'chat',
        { model, messages },
        {
          signal,
          onEvent: (event) =>
            event.type === 'text' ? update({ answer: turn.answer + event.text }) : onEvent(event),
        },
      );
      update({ result });
    },
    (task) => update({ task }),
  );
}
