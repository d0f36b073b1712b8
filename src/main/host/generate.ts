import type { BridgeEvent, ChatResult } from '../../shared/bridge.ts';
import { at } from '../../shared/lists.ts';
import type { Generator } from '../tasks/generator.ts';
import type { TextTask } from '../tasks/text/prompt.ts';
import { parseGenerationRequest } from '../tasks/text/request.ts';

/** Streams a chat's or a completion's text to the owner, who is shown only the first choice. */
export async function generate(
  generator: Generator,
  task: TextTask,
  body: unknown,
  signal: AbortSignal,
  emit: (event: BridgeEvent) => void,
): Promise<ChatResult> {
  const { choices, ...measures } = await generator.answer(parseGenerationRequest(body), {
    signal,
    task,
    client: 'owner',
    onProgress: (progress) => emit({ type: 'progress', progress }),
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
