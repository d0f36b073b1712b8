import path from 'node:path';
import { describeBatch, type BatchSummary } from '../../shared/batches.ts';
import type { Bridge, BridgeEvent, Parameters } from '../../shared/bridge.ts';
import { codeOf, messageOf, StagecoachError } from '../../shared/errors.ts';
import { ignore } from '../../shared/waiting.ts';
import { addFlags } from './flags.ts';
import type { CommandKit } from './kit.ts';
import { parametersOf } from './run-task.ts';
import { withHost, type Context } from './session.ts';
import { tableOf } from './terminal.ts';

/** Where progress goes to a log, each report is a line of its own. */
const LOG_INTERVAL_MS = 5_000;

interface BatchOptions {
  readonly output: string;
  readonly parameter?: readonly string[];
  readonly share?: boolean;
}

export function addBatchCommands({ program, define, context, ask }: CommandKit): void {
  addFlags(
    define(
      program,
      'batch <MODEL> <INPUT...>',
      "do a model's task for each file of a folder, or each line of a .txt or .jsonl",
    ),
    'workers',
  )
    .requiredOption(
      '--output <FILE>',
      'the .jsonl file for the results; run again, it goes on there',
    )
    .option('--parameter <NAME=VALUE...>', "one of the task's parameters, such as top_k=3")
    .option('--share', 'let the PCs that lend help, without asking; they see the inputs')
    .option('--no-share', 'keep the batch on this PC')
    .action((model: string, inputs: string[], options: BatchOptions) =>
      runBatch(context(), model, inputs, options),
    );
  define(program, 'batches', 'list the batches').action(() =>
    ask('batches', {}, (batches) =>
      batches.length === 0
        ? 'There are no batches.'
        : tableOf(batches, {
            MODEL: ({ model }) => model,
            INPUT: ({ title }) => title,
            STATE: ({ state }) => state,
            ITEMS: describeBatch,
            OUTPUT: ({ output }) => output,
          }),
    ),
  );
}

function runBatch(
  context: Context,
  model: string,
  inputs: readonly string[],
  { output, parameter = [], share }: BatchOptions,
): Promise<void> {
  const { terminal, signal } = context;
  const request = {
    ...{ model, share },
    inputs: inputs.map((input) => path.resolve(input)),
    output: path.resolve(output),
    parameters: parametersOf(parameter),
  };
  let loggedAtMs = -Infinity;
  const onEvent = (event: BridgeEvent): void => {
    if (!process.stderr.isTTY && performance.now() - loggedAtMs < LOG_INTERVAL_MS) return;
    loggedAtMs = performance.now();
    terminal.onEvent(event);
  };
  return withHost(context, 'dial', async (call) => {
    const { id, done } = await start(context, call, request);
    if (done > 0) terminal.log(`${output} has ${done} of the results already.`);
    const ended = await call('batch_wait', { id }, { onEvent }).catch(async (error: unknown) => {
      // A running host would go on with it.
      if (signal.aborted) await call('batch_cancel', { id }, { signal: undefined }).catch(ignore);
      throw error;
    });
    if (ended.state !== 'done') throw whyUnfinished(ended);
    for (const note of ended.notes) terminal.log(note);
    const firstFailure = { id, limit: 1, failed_only: true };
    const [failure] = ended.failed > 0 ? (await call('batch_items', firstFailure)).items : [];
    if (failure && 'error' in failure) {
      const input = JSON.stringify(failure.input).slice(0, 200);
      terminal.log(`The first item that failed is ${input}: ${failure.error.message}`);
    }
    terminal.result(ended, `${describeBatch(ended)}\nThe results are in ${ended.output}`);
  });
}

/** Before the first shared batch, a person at the terminal is asked. A script's log gets the same words. */
async function start(
  { terminal, signal }: Context,
  call: Bridge,
  request: Parameters<'batch_start'>,
): Promise<BatchSummary> {
  try {
    return await call('batch_start', request);
  } catch (error) {
    if (codeOf(error) !== 'consent_needed') throw error;
    terminal.log(`${messageOf(error)} --no-share keeps a batch on this PC.`);
    const answer = await terminal.ask('Share this batch? [Y/n] ', signal);
    return call('batch_start', { ...request, share: /^(y|yes|)$/i.test(answer ?? '') });
  }
}

function whyUnfinished({ error, done, total }: BatchSummary): StagecoachError {
  const { code, message, remedy } = StagecoachError.fromBody(
    error ?? { code: 'cancelled', message: 'The batch was stopped.' },
  );
  const again = `${done} of ${total ?? 'its'} items are done, and the same command goes on from there.`;
  return new StagecoachError(code, message, `${remedy} ${again}`.trim());
}
