import { z } from 'zod';
import { StagecoachError } from '../../shared/errors.ts';

/** A peer's text, without the control characters that could steer a terminal. */
export const peerText = z
  .string()
  // A slice keeps the whole string in memory.
  .max(10_000)
  .transform((value) => value.slice(0, 200).replace(/\p{Cc}/gu, ' '));

/** The same for an error, which may quote a name that a peer chose, and may have several lines. */
export function printable({ code, message, remedy }: StagecoachError): StagecoachError {
  const clean = (text: string): string => text.slice(0, 4000).replace(/[^\P{Cc}\n]/gu, ' ');
  return new StagecoachError(code, clean(message), clean(remedy));
}

export function peerFailed(message: string): StagecoachError {
  return new StagecoachError('peer_failed', message, 'Try again; the route is planned afresh.');
}
