import fs from 'node:fs';
import path from 'node:path';
import { fileURLToPath } from 'node:url';
import { Command } from 'commander';
import { z } from 'zod';
import type { Settings } from '../../shared/settings.ts';
import { addFlags, flagsOf } from '../cli/flags.ts';

/** Ends where an invite's alphabet does. Whether the invite is valid is for the host to say. */
const LINK = /^stagecoach:[\w/-]{0,8000}/i;

/** What one start of the app asks for. A second instance hands this to the first. */
export const intentSchema = z.discriminatedUnion('type', [
  z.object({ type: z.enum(['window', 'hidden', 'login', 'quit']) }),
  z.object({ type: z.literal('files'), paths: z.array(z.string()) }),
  z.object({ type: z.literal('invite'), invite: z.string() }),
]);
export type Intent = z.infer<typeof intentSchema>;

interface CommandLine {
  readonly home: string | undefined;
  readonly flags: Partial<Settings>;
  readonly intent: Intent;
}

interface OwnFlags {
  readonly home?: string;
  readonly hidden?: true;
  readonly atLogin?: true;
  readonly quit?: true;
}

/**
 * The app takes the flags of `serve`. Those that it doesn't know are Chromium's. `appFolder` is
 * among the words when the app runs from a clone.
 */
export function readCommandLine(words: readonly string[], appFolder: string): CommandLine {
  // Windows pastes a link into the command line as it is, so a quote in the link starts new words.
  // A stranger may have written those words, so they count as neither flags nor files.
  const linkAt = words.findIndex((word) => LINK.test(word));
  const command = addFlags(new Command(), 'all')
    .option('--home <DIR>')
    .option('--hidden')
    .option('--at-login')
    .option('--quit')
    .allowUnknownOption()
    .allowExcessArguments()
    .exitOverride()
    .parse(linkAt < 0 ? words : words.slice(0, linkAt), { from: 'user' });
  const own = command.opts<OwnFlags>();
  const invite = LINK.exec(words[linkAt] ?? '')?.[0];
  const paths = command.args.flatMap(existingPath).filter((file) => file !== appFolder);
  return { home: own.home, flags: flagsOf(command), intent: intentOf(own, invite, paths) };
}

function intentOf(own: OwnFlags, invite: string | undefined, paths: string[]): Intent {
  if (own.quit) return { type: 'quit' };
  if (invite !== undefined) return { type: 'invite', invite };
  if (paths.length > 0) return { type: 'files', paths: paths.map(markedIfFolder) };
  if (own.atLogin) return { type: 'login' };
  return { type: own.hidden ? 'hidden' : 'window' };
}

/** The page can't look at the disk, so a folder's path ends in a separator. */
function markedIfFolder(place: string): string {
  return fs.statSync(place).isDirectory() ? path.join(place, path.sep) : place;
}

/** Linux's file managers send `file:` addresses. */
function existingPath(word: string): string[] {
  try {
    const file = word.startsWith('file:') ? fileURLToPath(word) : path.resolve(word);
    return word !== '' && fs.existsSync(file) ? [file] : [];
  } catch {
    return [];
  }
}
