import type { ChatResult, Parameters } from '../../shared/bridge.ts';
import { at } from '../../shared/lists.ts';
import { CHAT } from '../tasks/chat.ts';
import { parseGenerationRequest } from '../tasks/text/request.ts';
import type { Call } from './commands.ts';

/** The owner's own chats, which show the first choice alone. */
export async function chat(
  { host, signal, emit, onProgress }: Call,
  body: Parameters<'chat'>,
): Promise<ChatResult> {
  const { choices, ...measures } = await host.generator.answer(parseGenerationRequest(body), {
    signal,
    onProgress,
    client: 'owner',
    task: CHAT,
    onGrowth(index, { pieces }) {
      for (const piece of index === 0 ? pieces : []) {
        if (piece.kind === 'content') emit({ type: 'text', text: piece.text });
        if (piece.kind === 'reasoning')
          emit({ type: 'text', text: piece.text, is_reasoning: true });
      }
    },
  });
  const { content, reasoning, calls, finishReason, ids } = at(choices, 0);
  return {
    text: content,
    ...(reasoning !== '' && { reasoning_content: reasoning }),
    ...(calls.length > 0 && { tool_calls: calls }),
    finish_reason: finishReason,
    output_ids: ids,
    ...measures,
  };
}
