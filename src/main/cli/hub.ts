import { createInterface } from 'node:readline/promises';
import { Writable } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { StagecoachError } from '../../shared/errors.ts';
import { describeHubAccess, HUB_LOGIN } from '../../shared/hub.ts';
import { unlessAborted } from '../../shared/waiting.ts';
import { encodingOf } from '../home/text-files.ts';
import type { CommandKit } from './kit.ts';

/** From a pipe, or typed unseen. */
async function readToken(signal: AbortSignal): Promise<string> {
  if (!process.stdin.isTTY) {
    const bytes = await unlessAborted(buffer(process.stdin), signal).finally(() =>
      process.stdin.destroy(),
    );
    return new TextDecoder(encodingOf(bytes)).decode(bytes);
  }
  const unseen = new Writable({ write: (_chunk, _encoding, done) => done() });
  const lines = createInterface({ input: process.stdin, output: unseen, terminal: true });
  // The terminal is raw meanwhile, so Ctrl+C arrives as a key.
  const left = new AbortController();
  lines.on('close', () => left.abort());
  process.stderr.write('Paste the token, which will not be shown, and press Enter: ');
  try {
    return await lines.question('', { signal: AbortSignal.any([signal, left.signal]) });
  } finally {
    lines.close();
    process.stderr.write('\n');
  }
}

/** The commands for the token of Hugging Face's hub. */
export function addHubCommands({ program, define, context, ask }: CommandKit): void {
  const hub = define(program, 'hub', 'say which token downloads from Hugging Face use');
  hub.action(() => ask('hub', {}, describeHubAccess));
  const login = define(hub, 'login', 'store a token, typed unseen or piped in')
    // Commander's own refusals would print the token.
    .allowExcessArguments()
    .allowUnknownOption();
  login.action(async () => {
    if (login.args.length > 0) {
      throw new StagecoachError(
        'invalid_request',
        'A token is not taken from the command line, which other programs and the history can see.',
        `Run "${HUB_LOGIN}" alone and paste it, or pipe it in.`,
      );
    }
    await ask('hub_login', { token: await readToken(context().signal) }, describeHubAccess);
  });
  define(hub, 'logout', 'delete the stored token').action(() =>
    ask('hub_logout', {}, describeHubAccess),
  );
}
