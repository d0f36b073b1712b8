// The token that downloads from Hugging Face's hub are made with.
import { z } from 'zod';

/** A remedy names this command if a token would help. The window then shows a field for one. */
export const HUB_LOGIN = 'stagecoach hub login';

/** In the order in which they are looked for. */
export const TOKEN_SOURCES = {
  variable: 'the token in HF_TOKEN',
  typed: 'the token that was typed into Stagecoach',
  hf_login: 'the token that "hf auth login" has saved',
} as const;
export type TokenSource = keyof typeof TOKEN_SOURCES;

/** All that anybody is told of the token. No command gives the token itself. */
export interface HubAccess {
  readonly url: string;
  readonly token_source: TokenSource | null;
  /** The token that was typed in. Its account is null if the hub could not be asked. */
  readonly typed: { readonly account: string | null } | null;
}

export const HUB_COMMANDS = {
  hub: z.object({}),
  /** Stores a token, unless the hub refuses it. */
  hub_login: z.object({ token: z.string() }),
  hub_logout: z.object({}),
};
export type HubResults = Record<keyof typeof HUB_COMMANDS, HubAccess>;

export function describeHubAccess({ url, token_source: source, typed }: HubAccess): string {
  const site = url.replace(/^https?:\/\//, '');
  if (source === null)
    return `Downloads from ${site} use no token. Only gated and private models need one.`;
  const used = `Downloads from ${site} use ${TOKEN_SOURCES[source]}`;
  if (typed === null) return `${used}.`;
  if (source === 'variable') return `${used}, which comes before the one that was typed in.`;
  return typed.account === null
    ? `${used}. The hub could not be asked whether it is valid.`
    : `${used}, of the account ${typed.account}.`;
}
