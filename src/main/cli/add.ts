import fs from 'node:fs';
import path from 'node:path';
import type { Bridge, Parameters, Result } from '../../shared/bridge.ts';
import { asStagecoachError, StagecoachError, type ErrorBody } from '../../shared/errors.ts';
import {
  choicesSchema,
  firstSourceOf,
  modelsAmong,
  type ImportChoice,
} from '../../shared/model-sources.ts';
import { formatSize } from '../../shared/sizes.ts';
import { readJson } from '../home/text-files.ts';
import { describeKind } from './reports.ts';
import { withHost, type Context } from './session.ts';

export type AddOptions = Pick<
  Parameters<'add'>,
  'name' | 'quantize' | 'private' | 'pick' | 'base' | 'task'
> & {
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
  // A base may be a member's model.
  return withHost(context, given.base === undefined ? 'none' : 'dial', async (call) => {
    const results: (Result<'add'> | { source: string; error: ErrorBody })[] = [];
    const lines: string[] = [];
    for (const source of sources) {
      try {
        const model = await addAsking(context, call, { ...given, ...source, manifest }, yes);
        results.push(model);
        lines.push(...describe(model, given.private === undefined));
      } catch (thrown) {
        if (sources.length === 1 || signal.aborted) throw thrown;
        // A source that fails does not keep the others out.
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
  const { name, bytes, notes, replaced, existed } = model;
  const facts = `${name} (${model.task?.name ?? describeKind(model)}, ${formatSize(bytes)})`;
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
      const choice = await choose(context, error);
      const { pick, base = parameters.base } = choice;
      const first = firstSourceOf(choice, parameters);
      if (!first) return addAsking(context, call, { ...parameters, pick, base }, acceptsProposal);
      const { quantize, ...others } = parameters;
      const added = await addAsking(
        context,
        call,
        { ...first, quantize, private: others.private },
        acceptsProposal,
      );
      if (!context.terminal.isJson)
        context.terminal.log(describe(added, others.private === undefined).join('\n'));
      return addAsking(context, call, { ...others, pick, base: added.name }, acceptsProposal);
    }
    if (error.code !== 'manifest_needed') throw error;
    if (!acceptsProposal) await confirm(context, error);
    return call('add', { ...parameters, manifest: error.proposal });
  }
}

/** Lists a source's models, and throws unless the person at the terminal picks one. */
async function choose(
  { terminal, signal }: Context,
  error: StagecoachError,
): Promise<ImportChoice> {
  const { choices } = choicesSchema.parse(error.proposal);
  if (!terminal.isJson) {
    const lines = choices.map(({ pick, base, first, label }, index) => {
      const flag = base === undefined ? `--pick "${pick ?? '.'}"` : `--base "${base}"`;
      return `${index + 1}. ${label}${first ? '' : `: ${flag}`}`;
    });
    terminal.log([...(process.stdin.isTTY ? [error.message] : []), ...lines].join('\n'));
  }
  const choice = choices[Number(await terminal.ask('Add which? [number] ', signal)) - 1];
  if (!choice) throw error;
  return choice;
}

/** Shows a proposed manifest, and throws unless the person at the terminal accepts it. */
async function confirm(
  { terminal, signal }: Context,
  { code, message, proposal }: StagecoachError,
): Promise<void> {
  if (!terminal.isJson)
    terminal.log(`Their tensors suggest this manifest:\n${JSON.stringify(proposal, null, 2)}`);
  if (/^y/i.test((await terminal.ask('Use it? [y/N] ', signal)) ?? '')) return;
  const remedy =
    'Accept the proposed manifest with --yes, pass an edited one with --manifest FILE, or add one graph alone.';
  throw new StagecoachError(code, message, remedy, undefined, proposal);
}
