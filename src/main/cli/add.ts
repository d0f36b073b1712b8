import fs from 'node:fs';
import path from 'node:path';
import readline from 'node:readline/promises';
import type { Bridge, Parameters, Result } from '../../shared/bridge.ts';
import { asStagecoachError, StagecoachError, type ErrorBody } from '../../shared/errors.ts';
import { choicesSchema, modelsAmong } from '../../shared/model-sources.ts';
import { formatSize } from '../../shared/sizes.ts';
import { readJson } from '../home/text-files.ts';
import { withHost, type Context } from './session.ts';

export type AddOptions = Pick<Parameters<'add'>, 'name' | 'quantize' | 'private' | 'pick'> & {
  readonly manifest?: string;
  readonly yes?: boolean;
};

type Source = Pick<Parameters<'add'>, 'source' | 'only'>;

/** What is not on the disk is left as it was typed: it may be on the hub. */
function sourcesOf(typed: readonly string[]): Source[] {
  const here = typed.filter((word) => fs.existsSync(word));
  const paths = here.map((word) =>
    path.join(path.resolve(word), fs.statSync(word).isDirectory() ? path.sep : ''),
  );
  return [
    ...modelsAmong(paths).map(({ path: source, only }) => ({ source, only })),
    ...[...new Set(typed)].filter((word) => !here.includes(word)).map((source) => ({ source })),
  ];
}

export function add(
  context: Context,
  typed: readonly string[],
  options: AddOptions,
): Promise<void> {
  const { terminal, signal } = context;
  const { manifest: manifestFile, yes = false, ...given } = options;
  const sources = sourcesOf(typed);
  const ofOne = (['name', 'manifest', 'pick'] as const).find((key) => options[key] !== undefined);
  if (sources.length > 1 && ofOne !== undefined) {
    throw new StagecoachError(
      'invalid_request',
      `--${ofOne} is for one model, and these are ${sources.length}: ${sources.map(({ source }) => source).join(', ')}.`,
      'Add them one by one.',
    );
  }
  const manifest = manifestFile === undefined ? undefined : readJson(manifestFile);
  return withHost(context, 'none', async (call) => {
    const results: (Result<'add'> | { source: string; error: ErrorBody })[] = [];
    const lines: string[] = [];
    for (const source of sources) {
      try {
        const model = await addAsking(context, call, { ...given, ...source, manifest }, yes);
        results.push(model);
        lines.push(...describe(model, given.private === undefined));
      } catch (thrown) {
        if (sources.length === 1 || signal.aborted) throw thrown;
        // One that fails does not keep the others out.
        const error = asStagecoachError(thrown);
        results.push({ source: source.source, error: error.toBody() });
        if (!terminal.isJson) terminal.log(`${source.source} was not added. ${error.describe()}`);
        process.exitCode = 1;
      }
    }
    terminal.result(sources.length === 1 ? results[0] : results, lines.join('\n'));
  });
}

function describe(model: Result<'add'>, isSharingUnsaid: boolean): string[] {
  const { name, kind, bytes, notes, replaced, existed } = model;
  const facts = `${name} (${kind.replace('_', ' ')}, ${formatSize(bytes)})`;
  const argument = /^[\w.-]+$/.test(name) ? name : `'${name}'`;
  const sharing = model.private
    ? `It is private. "stagecoach share ${argument}" lets the members of your network fetch and run it.`
    : `It is shared with the members of your network. "stagecoach share ${argument} --private" stops that.`;
  return [
    existed ? `${facts} was here already.` : `${replaced ? 'Replaced' : 'Added'} ${facts}.`,
    ...notes,
    ...(isSharingUnsaid && !model.borrowed ? [sharing] : []),
  ];
}

/** Adds a source, and puts the host's questions about it to the person at the terminal. */
async function addAsking(
  context: Context,
  call: Bridge,
  parameters: Parameters<'add'>,
  acceptsProposal: boolean,
): Promise<Result<'add'>> {
  try {
    return await call('add', parameters);
  } catch (error) {
    if (!(error instanceof StagecoachError)) throw error;
    if (error.code === 'choice_needed') {
      const pick = await choose(context, error);
      return addAsking(context, call, { ...parameters, pick }, acceptsProposal);
    }
    if (error.code !== 'manifest_needed') throw error;
    if (!acceptsProposal) await confirm(context, error);
    return call('add', { ...parameters, manifest: error.proposal });
  }
}

/** Resolves with '' where nobody is there to answer. */
async function ask({ terminal, signal }: Context, question: string): Promise<string> {
  if (!process.stdin.isTTY || terminal.isJson) return '';
  const lines = readline.createInterface({ input: process.stdin, output: process.stderr });
  return (await lines.question(question, { signal }).finally(() => lines.close())).trim();
}

/** Lists a source's models, and throws unless the person at the terminal picks one. */
async function choose(context: Context, error: StagecoachError): Promise<string> {
  const { choices } = choicesSchema.parse(error.proposal);
  if (!context.terminal.isJson) {
    const lines = choices.map(
      ({ pick, label }, index) => `${index + 1}. ${label}: --pick "${pick}"`,
    );
    context.terminal.log([...(process.stdin.isTTY ? [error.message] : []), ...lines].join('\n'));
  }
  const choice = choices[Number(await ask(context, 'Add which? [number] ')) - 1];
  if (!choice) throw error;
  return choice.pick;
}

/** Shows a proposed manifest, and throws unless the person at the terminal accepts it. */
async function confirm(
  context: Context,
  { code, message, proposal }: StagecoachError,
): Promise<void> {
  if (!context.terminal.isJson)
    context.terminal.log(
      `Their tensors suggest this manifest:\n${JSON.stringify(proposal, null, 2)}`,
    );
  if (/^y/i.test(await ask(context, 'Use it? [y/N] '))) return;
  const remedy =
    'Accept the proposed manifest with --yes, pass an edited one with --manifest FILE, or add one graph alone.';
  throw new StagecoachError(code, message, remedy, undefined, proposal);
}
