// The hub's token has a file of its own, and is no setting, so that nothing that shows settings can show it.
import path from 'node:path';
import { z } from 'zod';
import { storeEnvironmentSchema } from '../../shared/discover.ts';
import { StagecoachError } from '../../shared/errors.ts';
import { TOKEN_SOURCES, type HubAccess, type TokenSource } from '../../shared/hub.ts';
import type { Home } from '../home/home.ts';
import { Program } from '../programs/program.ts';
import type { HubToken } from './sources/job.ts';
import { hubHome } from './sources/stores/hub-cache.ts';
import { attempt, folderNamed, smallText } from './sources/stores/store.ts';

const FILE = 'hub-tokens.json';
/** What a header can carry. The error for any other text would quote it. */
const SENDABLE = /^[!-~]{1,4096}$/;

/** By the hub's address, so that a token that was typed for one hub never goes to a mirror. */
const storedSchema = z.record(
  z.string(),
  z.object({ token: z.string().regex(SENDABLE), account: z.string().nullable() }),
);

export function hubUrl(): string {
  return (process.env.HF_ENDPOINT ?? '').replace(/\/+$/, '') || 'https://huggingface.co';
}

/** People paste a token with its line's end, and Windows' `set` keeps the quotes around it. */
function cleaned(text = ''): string {
  return text.trim().replace(/^(["'])(.*)\1$/, '$2');
}

/** Not `readOrSetAside`, which would leave a copy of the token that no logout deletes. */
function storedIn(home: Home): z.infer<typeof storedSchema> {
  return home.readCache(FILE, storedSchema) ?? {};
}

/** Where huggingface_hub keeps it. A file that holds no token must not stop a public download. */
function savedByHf(): string | undefined {
  if (/^(1|on|yes|true)$/i.test(process.env.HF_HUB_DISABLE_IMPLICIT_TOKEN ?? '')) return undefined;
  const environment = storeEnvironmentSchema.parse(process.env);
  const file =
    folderNamed(process.env.HF_TOKEN_PATH, environment) ?? path.join(hubHome(environment), 'token');
  const text = cleaned(attempt(() => smallText(file)));
  return SENDABLE.test(text) ? text : undefined;
}

function findToken(home: Home): HubToken | undefined {
  const found: [TokenSource, string | undefined][] = [
    ['variable', cleaned(process.env.HF_TOKEN)],
    ['typed', storedIn(home)[hubUrl()]?.token],
    ['hf_login', savedByHf()],
  ];
  const [source, text] = found.find(([, candidate]) => candidate) ?? [];
  return source && text ? { source, text } : undefined;
}

function checkSendable(text: string, subject: string): void {
  if (SENDABLE.test(text)) return;
  throw new StagecoachError(
    'invalid_request',
    `${subject} is empty, too long, or has spaces or signs that no token has.`,
    `Copy it again from ${hubUrl()}/settings/tokens. It starts with hf_.`,
  );
}

/** The token for a download that starts now. */
export function hubToken(home: Home): HubToken | undefined {
  const token = findToken(home);
  if (token) checkSendable(token.text, TOKEN_SOURCES[token.source].replace('the', 'The'));
  return token;
}

export function hubAccess(home: Home): HubAccess {
  const url = hubUrl();
  const typed = storedIn(home)[url];
  return {
    url,
    token_source: findToken(home)?.source ?? null,
    typed: typed ? { account: typed.account } : null,
  };
}

/** Asks the hub whose token it is, and stores it unless the hub refuses it. */
export async function logIn(home: Home, typed: string, signal: AbortSignal): Promise<HubAccess> {
  const token = cleaned(typed);
  checkSendable(token, 'That token');
  const program = new Program<HubToken, string | null>({
    entry: 'models/sources/hub-account.js',
    heapMib: 256,
    died: (how) => new StagecoachError('internal_error', `The token's check ${how}`, 'Try again.'),
  });
  const account = await program
    .ask({ source: 'typed', text: token }, signal)
    .finally(() => program.close());
  home.write(FILE, { ...storedIn(home), [hubUrl()]: { token, account } });
  return hubAccess(home);
}

/** Deletes the tokens that were typed in, for all hubs. */
export function logOut(home: Home): HubAccess {
  home.delete(FILE);
  return hubAccess(home);
}
