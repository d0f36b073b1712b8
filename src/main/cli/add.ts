import fs from 'node:fs';
import path from 'node:path';
import readline from 'node:readline/promises';
import type { Parameters } from '../../shared/bridge.ts';
import { StagecoachError } from '../../shared/errors.ts';
import { formatSize } from '../../shared/sizes.ts';
import { readJson } from '../home/text-files.ts';
import { withHost, type Context } from './session.ts';

export type AddOptions = Pick<Parameters<'add'>, 'name' | 'quantize' | 'private'> & {
  readonly manifest?: string;
  readonly yes?: boolean;
};

function sourceOf(typed: readonly string[]): Pick<Parameters<'add'>, 'source' | 'only'> {
  const [first = '', ...others] = typed;
  if (others.length === 0) return { source: fs.existsSync(first) ? path.resolve(first) : first };
  const files = typed.map((file) => path.resolve(file));
  const source = path.dirname(path.resolve(first));
  if (files.every((file) => path.dirname(file) === source))
    return { source, only: files.map((file) => path.basename(file)) };
  throw new StagecoachError(
    'invalid_request',
    'The files of one model must lie in one folder.',
    'Move them together, or add them one by one.',
  );
}

export function add(
  context: Context,
  typed: readonly string[],
  options: AddOptions,
): Promise<void> {
  const { manifest: manifestFile, yes, ...wishes } = options;
  const parameters = {
    ...wishes,
    ...sourceOf(typed),
    manifest: manifestFile === undefined ? undefined : readJson(manifestFile),
  };
  return withHost(context, 'none', async (call) => {
    const model = await call('add', parameters).catch(async (error: unknown) => {
      if (!(error instanceof StagecoachError) || error.code !== 'manifest_needed') throw error;
      if (!yes) await confirm(context, error);
      return call('add', { ...parameters, manifest: error.proposal });
    });
    const { name, kind, bytes, notes, replaced } = model;
    context.terminal.result(
      model,
      [
        `${replaced ? 'Replaced' : 'Added'} ${name} (${kind.replace('_', ' ')}, ${formatSize(bytes)}).`,
        ...notes,
      ].join('\n'),
    );
  });
}

/** Shows a proposed manifest, and throws unless the person at the terminal accepts it. */
async function confirm(
  { terminal, signal }: Context,
  { code, message, proposal }: StagecoachError,
): Promise<void> {
  if (!terminal.isJson)
    terminal.log(`Their tensors suggest this manifest:\n${JSON.stringify(proposal, null, 2)}`);
  if (process.stdin.isTTY && !terminal.isJson) {
    const lines = readline.createInterface({ input: process.stdin, output: process.stderr });
    const answer = await lines.question('Use it? [y/N] ', { signal }).finally(() => lines.close());
    if (/^y/i.test(answer.trim())) return;
  }
  const remedy =
    'Accept the proposed manifest with --yes, pass an edited one with --manifest FILE, or add one graph alone.';
  throw new StagecoachError(code, message, remedy, undefined, proposal);
}
