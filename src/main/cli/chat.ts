import readline from 'node:readline';
import type { Bridge, ChatResult } from '../../shared/bridge.ts';
import type { Effort } from '../../shared/conversations.ts';
import { withHost, type Context } from './session.ts';

export interface SamplingOptions {
  readonly maxTokens?: number;
  readonly temperature?: number;
  readonly seed?: number;
}

export interface ChatOptions extends SamplingOptions {
  readonly system?: string;
  readonly reasoningEffort?: Effort;
}

/** The options as the fields of a request. */
export function samplingOf({ maxTokens, temperature, seed }: SamplingOptions): object {
  return { max_tokens: maxTokens, temperature, seed };
}

/** Answers one prompt, or without one, each line of standard input in turn. */
export function chat(
  context: Context,
  model: string,
  prompt: string | undefined,
  options: ChatOptions,
): Promise<void> {
  const { terminal, signal } = context;
  const { system, reasoningEffort: reasoning_effort } = options;
  const messages: object[] = system === undefined ? [] : [{ role: 'system', content: system }];
  const ask = async (call: Bridge, content: string): Promise<ChatResult> => {
    messages.push({ role: 'user', content });
    const answer = await call('chat', {
      model,
      messages,
      reasoning_effort,
      ...samplingOf(options),
    });
    const { text, reasoning_content } = answer;
    messages.push({ role: 'assistant', content: text, reasoning_content });
    if (!terminal.isJson) terminal.result(answer, '');
    return answer;
  };

  return withHost(context, 'dial', async (call) => {
    if (prompt !== undefined) {
      const answer = await ask(call, prompt);
      if (terminal.isJson) terminal.result(answer, '');
      return;
    }
    await call('load', { model });
    const isTyped = process.stdin.isTTY;
    if (isTyped) terminal.log('Type a message. Ctrl+D ends the chat.');
    const lines = readline.createInterface({
      input: process.stdin,
      output: isTyped ? process.stderr : undefined,
      signal,
    });
    // In a terminal, readline takes Ctrl+C for itself.
    lines.on('SIGINT', () => process.emit('SIGINT'));
    let isOpen = true;
    lines.once('close', () => (isOpen = false));
    const showPrompt = (): void => {
      if (isOpen) lines.prompt();
    };
    const answers: ChatResult[] = [];
    try {
      showPrompt();
      for await (const line of lines) {
        if (line.trim() !== '') answers.push(await ask(call, line));
        showPrompt();
      }
    } finally {
      lines.close();
    }
    if (terminal.isJson) terminal.result(answers, '');
  });
}
