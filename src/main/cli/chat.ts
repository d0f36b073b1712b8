import fs from 'node:fs';
import readline from 'node:readline';
import type { Bridge, ChatResult } from '../../shared/bridge.ts';
import type { Effort } from '../../shared/conversations.ts';
import { asStagecoachError, messageOf, StagecoachError } from '../../shared/errors.ts';
import { formatSize } from '../../shared/sizes.ts';
import { MAX_PICTURE_BYTES } from '../tasks/media/limits.ts';
import { withHost, type Context } from './session.ts';

export interface SamplingOptions {
  readonly maxTokens?: number;
  readonly temperature?: number;
  readonly seed?: number;
}

export interface ChatOptions extends SamplingOptions {
  readonly system?: string;
  readonly reasoningEffort?: Effort;
  readonly image?: readonly string[];
}

/** A terminal puts quotes around the path of a file that is dropped on it. */
const ATTACHING = /^\/image\s+(["']?)(.+?)\1\s*$/;

/** A picture's file as a part of a message. */
function imagePart(file: string): object {
  try {
    if (fs.statSync(file).size > MAX_PICTURE_BYTES)
      throw new Error(`it has more than ${formatSize(MAX_PICTURE_BYTES)}`);
    const url = `data:;base64,${fs.readFileSync(file, 'base64')}`;
    return { type: 'image_url', image_url: { url } };
  } catch (error) {
    const message = `The picture "${file}" can't be read: ${messageOf(error)}.`;
    throw new StagecoachError('file_unreadable', message, 'Name a JPEG, PNG or WebP file.');
  }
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
  /** The pictures for the next message. */
  const attached = (options.image ?? []).map(imagePart);
  const ask = async (call: Bridge, text: string): Promise<ChatResult> => {
    const content = attached.length > 0 ? [...attached.splice(0), { type: 'text', text }] : text;
    const question = { role: 'user', content };
    const answer = await call('chat', {
      model,
      messages: [...messages, question],
      reasoning_effort,
      ...samplingOf(options),
    });
    const { reasoning_content } = answer;
    messages.push(question, { role: 'assistant', content: answer.text, reasoning_content });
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
    if (isTyped)
      terminal.log(
        'Type a message, or "/image FILE" to attach a picture to the next. Ctrl+D ends the chat.',
      );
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
    const take = async (line: string): Promise<void> => {
      const file = ATTACHING.exec(line)?.[2];
      const hasPicture = file !== undefined || attached.length > 0;
      try {
        if (file !== undefined) attached.push(imagePart(file));
        else if (line.trim() !== '') answers.push(await ask(call, line));
      } catch (error) {
        // A mistyped path or a picture that is refused must not cost a person their conversation.
        if (!isTyped || !hasPicture || signal.aborted) throw error;
        terminal.log(asStagecoachError(error).describe());
      }
    };
    try {
      showPrompt();
      for await (const line of lines) {
        await take(line);
        showPrompt();
      }
    } finally {
      lines.close();
    }
    if (terminal.isJson) terminal.result(answers, '');
  });
}
