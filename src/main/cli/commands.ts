import fs from 'node:fs';
import path from 'node:path';
import { Argument, Command, Option } from 'commander';
import { COMPLETION_TOKENS, quantizationSchema, type Result } from '../../shared/bridge.ts';
import { EFFORTS } from '../../shared/conversations.ts';
import { storeEnvironmentSchema } from '../../shared/discover.ts';
import { describeTime } from '../../shared/schedule.ts';
import { VERSION } from '../programs/installation.ts';
import { add, type AddOptions } from './add.ts';
import { addBatchCommands } from './batch.ts';
import { chat, samplingOf, type ChatOptions, type SamplingOptions } from './chat.ts';
import { getSetting, setSetting } from './config.ts';
import { addDeviceCommands } from './devices.ts';
import { addFlags } from './flags.ts';
import { addHubCommands } from './hub.ts';
import { commandKit, toNumber, type CommandKit } from './kit.ts';
import { addNetworkCommands } from './network.ts';
import { describeCatalogue, describeDiscovered } from './offers.ts';
import { addQuantizeCommand } from './quantize.ts';
import { addQueryCommand } from './query/command.ts';
import {
  describeCompiles,
  describeModels,
  describeSharing,
  describeStages,
  describeStatus,
} from './reports.ts';
import type { TaskOptions } from './run-task.ts';
import { run } from './run.ts';
import { addTaskFlags, takeTask, TASK_NAMES } from './task-flags.ts';
import type { Terminal } from './terminal.ts';

const DEFAULT_PAUSE_MINUTES = 60;

/** The `stagecoach` command. */
export function buildCommands(terminal: Terminal, signal: AbortSignal): Command {
  const program = new Command('stagecoach')
    .description('Runs models on stage workers, on this PC or across a network of PCs.')
    .version(VERSION)
    .enablePositionalOptions()
    .exitOverride()
    .configureOutput({ outputError: () => undefined });
  const kit = commandKit(program, terminal, signal);
  const { define, context, ask } = kit;

  addFlags(define(program, 'serve', 'run a host without a window'), 'all').action(async () => {
    const { serve } = await import('./serve.ts');
    await serve(context());
  });

  const adding = define(
    program,
    'add <SOURCE...>',
    "import each file, folder, zip, shard's tar, or Hugging Face id (also ID:QUANT, ID/PATH) or URL",
  )
    .option('--name <NAME>', 'what to call it; a name in use is replaced')
    .addOption(
      new Option(
        '--quantize <TO>',
        'for safetensors and unquantised GGUF; none computes in float32',
      ).choices(quantizationSchema.options),
    )
    .option('--private', 'neither offer it to peers nor run it on them')
    .option('--no-private', "offer it to peers; by default only a public repository's model is")
    .option('--pick <PATH>', 'which model, of a source that holds several')
    .option(
      '--base <MODEL>',
      'the model that a LoRA adapter is for; by default the one that it names',
    )
    .option('--manifest <FILE>', 'the stage graph manifest, for graphs that come without one')
    .option('--yes', 'accept the manifest that is proposed for them')
    .addOption(
      new Option('--task <TASK>', "what a graph does, where its own files don't say").choices(
        TASK_NAMES,
      ),
    );
  addTaskFlags(adding).action(
    (typed: string[], options: Omit<AddOptions, 'task'> & { task?: string }) => {
      const { task, others } = takeTask(options.task, options);
      return add(context(), typed, { ...others, task });
    },
  );
  define(program, 'catalogue', 'list chat models to add, and where each would fit').action(() =>
    ask('catalogue', {}, describeCatalogue, 'dial'),
  );
  define(
    program,
    'discover',
    "list the models that Ollama, LM Studio and Hugging Face's cache hold on this PC",
  ).action(() => {
    const environment = { ...storeEnvironmentSchema.parse(process.env), PWD: process.cwd() };
    return ask('discover', { environment }, describeDiscovered);
  });
  addHubCommands(kit);
  define(program, 'models', 'list the models').action(() => ask('models', {}, describeModels));
  define(program, 'remove <NAME>', 'remove a model')
    .option('--with-adapters', 'remove its adapters too')
    .action((model: string, { withAdapters }: { withAdapters?: boolean }) =>
      ask(
        'remove',
        { model, with_adapters: withAdapters },
        ({ removed, adapters = [] }) => `Removed ${[removed, ...adapters].join(', ')}.`,
      ),
    );
  define(program, 'rename <NAME> <NEW>', 'give a model another name').action(
    (model: string, name: string) =>
      ask('rename', { model, name }, (summary) => `Renamed ${model} to ${summary.name}.`),
  );
  define(program, 'load <MODEL>', 'prepare a route')
    .option('--keep', 'keep it loaded, also across restarts')
    .option('--wait', 'also wait until it is compiled for the GPU or the NPU')
    .action((model: string, { keep, wait }: { keep?: boolean; wait?: boolean }) =>
      ask(
        'load',
        // Without a running host, a compile would end with this command.
        { model, keep, wait: wait ?? context().home.runningUrl() === undefined },
        ({ stages, compiles }) => `${describeStages(stages)}\n${describeCompiles(compiles)}`.trim(),
        'dial',
      ),
    );
  define(program, 'unload <MODEL>', "end a model's workers").action((model: string) =>
    ask('unload', { model }, ({ unloaded }) => `Unloaded ${unloaded}.`),
  );

  addFlags(
    define(
      program,
      'run <MODEL>',
      "do a model's task, or run a graph on tensors; MODEL is a name, NAME.STAGE or a path",
    ),
    'workers',
  )
    .option(
      '--input <[NAME=]FILE...>',
      "a picture, a sound or a text file; or tensors in .npy, .npz, .pb or .json, unnamed ones in the graph's order",
    )
    .option('--text <TEXT...>', 'a text for the task; to rerank, the query and then the documents')
    .option('--parameter <NAME=VALUE...>', "one of the task's parameters, such as top_k=3")
    .option(
      '--output <PATH>',
      "the file for a task's result; the folder for tensors, one .npy each",
    )
    .action((model: string, options: Partial<TaskOptions>) =>
      run(context(), model, { input: [], text: [], parameter: [], ...options }),
    );
  addTaskFlags(
    define(
      program,
      'task <MODEL>',
      "say what a stored graph does, where its own files didn't",
    ).addArgument(
      new Argument('<TASK>', 'none takes the task away').choices([...TASK_NAMES, 'none']),
    ),
  )
    .option('--files <SOURCE>', 'a folder or a Hugging Face id with its tokenizer or its configs')
    .action((model: string, name: string, options: { files?: string }) => {
      const { task = null } = takeTask(name === 'none' ? undefined : name, options);
      const files =
        options.files &&
        (fs.existsSync(options.files) ? path.resolve(options.files) : options.files);
      return ask('set_task', { model, task, files }, (summary) =>
        [
          task ? `${summary.name} does ${task.name}.` : `${summary.name} takes only tensors.`,
          ...summary.notes,
        ].join('\n'),
      );
    });
  addBatchCommands(kit);
  addQuantizeCommand(kit);
  const defineGenerating = (usage: string, description: string): Command =>
    addFlags(define(program, usage, description), 'workers')
      .option('--max-tokens <N>', 'the longest answer', toNumber)
      .option('--temperature <T>', "0 is greedy; by default the model's own", toNumber)
      .option('--seed <N>', 'repeats a sampled answer', toNumber);
  defineGenerating('chat <MODEL> [PROMPT]', 'stream an answer; interactive without PROMPT')
    .option('--system <TEXT>', 'a system message')
    .option(
      '--image <FILE>',
      'attach a picture to the first message; repeatable',
      (file, files: string[] | undefined) => [...(files ?? []), file],
    )
    .addOption(
      new Option(
        '--reasoning-effort <EFFORT>',
        'how much the model thinks; none turns it off',
      ).choices(EFFORTS),
    )
    .action((model: string, prompt: string | undefined, options: ChatOptions) =>
      chat(context(), model, prompt, options),
    );
  defineGenerating(
    'complete <MODEL> <PROMPT>',
    'continue a text; it needs no chat template',
  ).action(
    (
      model: string,
      prompt: string,
      { maxTokens = COMPLETION_TOKENS, ...options }: SamplingOptions,
    ) =>
      ask(
        'complete',
        { model, prompt, ...samplingOf({ maxTokens, ...options }) },
        () => '',
        'dial',
      ),
  );
  define(program, 'embed <MODEL> <TEXT...>', "print a text encoder's vector for each text")
    .option('--prompt-name <NAME>', "which of the model's prompts goes before each text")
    .action((model: string, inputs: string[], options: { promptName?: string }) =>
      ask(
        'embed',
        { model, inputs, prompt_name: options.promptName },
        ({ embeddings, truncated, max_tokens: most }) => {
          for (const index of terminal.isJson ? [] : truncated)
            terminal.log(`Text ${index + 1} was cut to the ${most} tokens that the model reads.`);
          return embeddings.map((vector) => vector.join(' ')).join('\n');
        },
        'dial',
      ),
    );
  define(program, 'status', "show the host's memory, stages and peers").action(() =>
    ask('status', {}, describeStatus),
  );

  define(program, 'share <MODEL>', 'offer a model to peers, and let it run on them')
    .option('--private', 'do neither')
    .action((model: string, options: { private?: boolean }) =>
      ask('share', { model, private: options.private ?? false }, describeSharing),
    );
  addDeviceCommands(kit);
  addLendingCommands(kit);
  addQueryCommand(kit, signal);

  const config = define(program, 'config', 'read and change the stored settings');
  define(config, 'get [KEY]', 'show one setting, or all').action((key: string | undefined) =>
    getSetting(context(), key),
  );
  define(
    config,
    'set <KEY> <VALUE...>',
    "store a setting; the keys are serve's flags, and null resets one",
  )
    .allowUnknownOption()
    .action((key: string, values: string[]) => setSetting(context(), key, values));

  addNetworkCommands(kit);

  define(program, 'worker', 'be a stage worker for any host')
    .requiredOption('--host <H>', "the host's address")
    .requiredOption('--port <P>', 'the port that it listens on', toNumber)
    .requiredOption('--token <T>', 'the token that it expects')
    .action(async (address: { host: string; port: number; token: string }) => {
      const { serveStage } = await import('../../worker/serve.ts');
      signal.addEventListener('abort', () => process.exit(130));
      await serveStage(address);
    });
  return program;
}

function describePause({ paused_until: until }: Result<'pause'>): string {
  return until === null
    ? 'Lending is not paused.'
    : `Lending is paused until ${describeTime(new Date(until), new Date())}.`;
}

function addLendingCommands({ program, define, ask }: CommandKit): void {
  define(program, 'pause', 'take back what is lent, and lend nothing for a while')
    .argument('[MINUTES]', 'for how long, up to a week', toNumber, DEFAULT_PAUSE_MINUTES)
    .action((minutes: number) => ask('pause', { minutes }, describePause));
  define(program, 'resume', 'end a pause of lending').action(() =>
    ask('pause', { minutes: 0 }, describePause),
  );
}
