import { CommanderError } from 'commander';
import { asStagecoachError, StagecoachError } from '../../shared/errors.ts';
import { ignore } from '../../shared/waiting.ts';
import { buildCommands } from './commands.ts';
import { Terminal } from './terminal.ts';

// Read before parsing, so that a mistake in the arguments is reported as JSON too.
const terminal = new Terminal(
  process.argv.some(
    (word, index) => word === '--json' && process.argv[index - 1] !== '--worker-arg',
  ),
);

const interrupted = new AbortController();
for (const name of ['SIGINT', 'SIGTERM', 'SIGHUP', 'SIGBREAK'] as const) {
  process.on(name, () => {
    // The first signal asks for an orderly end. A second one exits at once, and the workers follow.
    if (interrupted.signal.aborted) process.exit(130);
    interrupted.abort();
  });
}
// A reader such as `head` has gone.
process.stdout.on('error', () => interrupted.abort());
// A host outlives whoever read its log.
process.stderr.on('error', ignore);

function explain(thrown: unknown): StagecoachError {
  if (!(thrown instanceof CommanderError)) return asStagecoachError(thrown);
  const reason =
    thrown.code === 'commander.help'
      ? 'no command was given'
      : thrown.message.replace(/^error: |\.$/g, '');
  return new StagecoachError(
    'invalid_request',
    `The command line is not valid: ${reason}.`,
    'See "stagecoach --help".',
  );
}

try {
  await buildCommands(terminal, interrupted.signal).parseAsync();
} catch (thrown) {
  if (!(thrown instanceof CommanderError && thrown.exitCode === 0)) {
    const error = explain(thrown);
    if (terminal.isJson) terminal.result({ error: error.toBody() }, '');
    else terminal.log(error.describe());
    process.exitCode = interrupted.signal.aborted ? 130 : 1;
  }
}
