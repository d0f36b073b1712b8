// How pictures pass through a chat template. While messages are fitted to it, a mark in a message's text
// stands for each picture, so that it goes wherever that text goes.
import { randomInt } from 'node:crypto';
import type { PictureText } from '../../models/pictures.ts';
import type { Message } from './chat-fields.ts';

/** The index of a picture's message, and its own among that message's pictures. */
export type PictureAddress = readonly [message: number, picture: number];

/** Where a picture's tokens belong among the others of a prompt. */
export interface PicturePlace {
  readonly address: PictureAddress;
  readonly before: number;
}

/** Whether a template takes a picture as a part of the content, or else needs its placeholder in the text. */
export interface PictureForm extends Pick<PictureText, 'placeholder'> {
  readonly asPart: boolean;
}

/** No client can guess it. */
const KEY = String(randomInt(1e14, 2e14));
const MARKS = new RegExp(`${KEY}/\\d+/\\d+/`, 'g');

export const markOf = (address: PictureAddress): string => `${KEY}/${address.join('/')}/`;

/** A message's text, escaped, with the marks of its pictures. */
export function withPictureMarks(
  { content, attachments = [] }: Message,
  index: number,
  escape: (text: string) => string,
): string {
  const marked = attachments.map(
    ({ at }, own) =>
      escape(content.slice(attachments[own - 1]?.at ?? 0, at)) + markOf([index, own]),
  );
  return marked.join('') + escape(content.slice(attachments.at(-1)?.at ?? 0));
}

export function withPlaceholders(text: string, form: PictureForm | undefined): string {
  return form ? text.replace(MARKS, () => form.placeholder) : text;
}

/** The parts that transformers gives a template. False for a text without pictures. */
export function partsOf(text: string): Record<string, string>[] | false {
  const pieces = text.split(MARKS);
  const parts = pieces.flatMap((piece, index): Record<string, string>[] => [
    ...(index > 0 ? [{ type: 'image' }] : []),
    ...(piece === '' ? [] : [{ type: 'text', text: piece }]),
  ]);
  return pieces.length > 1 && parts;
}

/** In the order in which a template meets them. */
export function picturesIn(turns: readonly { readonly content: string }[]): PictureAddress[] {
  return turns
    .flatMap(({ content }) => content.match(MARKS) ?? [])
    .map((mark) => mark.split('/').map(Number))
    .map(([, message = 0, picture = 0]) => [message, picture]);
}

/** A prompt with the tokens that begin and end each picture, and nothing between them yet. */
export function framed(prompt: string, text: PictureText | undefined): string {
  if (!text) return prompt;
  const { placeholder, begin, end, margin } = text;
  return prompt.split(placeholder).join(margin + begin + end + margin);
}

/** Throws unless the prompt's tokens have a frame for each picture. */
export function placesOf(
  pictures: readonly PictureAddress[],
  ids: readonly number[],
  tokenOf: (id: number) => string,
  text: PictureText | undefined,
): PicturePlace[] {
  if (!text) return [];
  const tokens = ids.map((id) => tokenOf(id));
  const ends = [...tokens.keys()].filter(
    (index) => tokens[index] === text.end && tokens[index - 1] === text.begin,
  );
  if (ends.length !== pictures.length)
    throw new Error(`it has "${text.begin}" ${ends.length} times for ${pictures.length} pictures`);
  return pictures.map((address, index) => ({ address, before: ends[index] ?? 0 }));
}
