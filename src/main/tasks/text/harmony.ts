// Harmony, the format of gpt-oss. An answer is a row of messages, each with a header that names its
// channel: `analysis` for thoughts, `commentary` for calls and words before them, `final` for the answer.
import type { Effort } from '../../../shared/conversations.ts';
import { anyOf, exactly, inTurn, type Format, type Tag } from './grammar/format.ts';

export const HARMONY = {
  start: '<|start|>',
  channel: '<|channel|>',
  constrain: '<|constrain|>',
  message: '<|message|>',
  /** Ends a message, and not the answer. */
  end: '<|end|>',
};

export const HARMONY_ENDS = ['<|return|>', '<|call|>'];
/** The template prints any word as the effort, but the format has only these. */
export const HARMONY_EFFORTS: readonly Effort[] = ['low', 'medium', 'high'];
/** The prompt has written the first message's start and role. These may follow. */
export const HEADER_STARTS = [HARMONY.channel, HARMONY.constrain, HARMONY.message, ' to='];

export function isHarmony(template: string): boolean {
  return template.includes(HARMONY.channel) && template.includes(HARMONY.message);
}

/** Models also write a call in the channel `analysis`. What goes to no tool of the client's counts as thoughts. */
export function readHeader(header: string): {
  tool?: string;
  channel: 'analysis' | 'commentary' | 'final';
} {
  const [, tool] = / to=functions\.([\w.:-]+)/.exec(header) ?? [];
  const isThought = / to=(?!assistant)/.test(header) || header.includes('analysis');
  if (header.includes(`${HARMONY.channel}final`)) return { channel: 'final' };
  return { tool, channel: isThought ? 'analysis' : 'commentary' };
}

/** Thoughts, and then one of `calls` or the final message. `content` is undefined if any text will do. */
export function harmonyFormat(
  calls: Format | undefined,
  content: Format | undefined,
  mustCall: boolean,
): Format {
  const text: Format = { type: 'any_text', excludes: Object.values(HARMONY) };
  // Words before a call would become part of the content.
  const channels = content || mustCall ? ['analysis'] : ['analysis', 'commentary'];
  const tags = channels.map((channel): Tag => ({
    type: 'tag',
    begin: HARMONY.channel + channel + HARMONY.message,
    content: text,
    end: `${HARMONY.end}${HARMONY.start}assistant`,
  }));
  const kinds = ['', ` ${HARMONY.constrain}json`, `${HARMONY.constrain}json`, ' json'];
  const headers = kinds.map((kind) => exactly(`${HARMONY.channel}final${kind}${HARMONY.message}`));
  const final = inTurn(anyOf(...headers), content ?? { type: 'any_text' });
  const last = calls && mustCall ? calls : anyOf(final, ...(calls ? [calls] : []));
  return inTurn({ type: 'tags_with_separator', tags, separator: '' }, last);
}
