import { InvalidArgumentError, type Command } from 'commander';
import type { Command as BridgeCommand, Parameters, Result } from '../../shared/bridge.ts';
import { Home } from '../home/home.ts';
import type { Reach } from '../network/network.ts';
import { flagsOf } from './flags.ts';
import { withHost, type Context } from './session.ts';
import type { Terminal } from './terminal.ts';

/** What each command is built with. */
export interface CommandKit {
  readonly program: Command;
  readonly terminal: Terminal;
  /** Adds a command that takes `--home` and `--json`. */
  readonly define: (parent: Command, usage: string, description: string) => Command;
  /** The home and the flags of the command that is being run. */
  readonly context: () => Context;
  /** Makes one call to the host, and prints its result. */
  readonly ask: <Name extends BridgeCommand>(
    name: Name,
    parameters: Parameters<Name>,
    describe: (result: Result<Name>) => string,
    reach?: Reach,
  ) => Promise<void>;
}

export function toNumber(text: string): number {
  if (text.trim() === '' || !Number.isFinite(Number(text)))
    throw new InvalidArgumentError('Expected a number.');
  return Number(text);
}

function withCommonOptions(command: Command): Command {
  return command
    .option('--home <DIR>', 'the home folder (or STAGECOACH_HOME)')
    .option('--json', 'print one JSON value on standard output');
}

export function commandKit(program: Command, terminal: Terminal, signal: AbortSignal): CommandKit {
  let command = program;
  program.hook('preAction', (_program, running) => void (command = running));
  const context = (): Context => {
    const home = new Home(command.optsWithGlobals<{ home?: string }>().home);
    return { home, terminal, signal, flags: flagsOf(command) };
  };
  return {
    program: withCommonOptions(program),
    terminal,
    define: (parent, usage, description) =>
      withCommonOptions(parent.command(usage).description(description)),
    context,
    ask: (name, parameters, describe, reach = 'none') =>
      withHost(context(), reach, async (call) => {
        const result = await call(name, parameters);
        terminal.result(result, describe(result));
      }),
  };
}
