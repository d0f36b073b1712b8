import path from 'node:path';
import { asStagecoachError, StagecoachError } from '../../../shared/errors.ts';
import { isCompanion, isGguf } from '../../../shared/gguf-names.ts';
import { at, uniqueBy } from '../../../shared/lists.ts';
import type { ImportChoice } from '../../../shared/model-sources.ts';
import { readModelFile } from '../../../shared/onnx/model-file.ts';
import { externalDataOf, tensorsIn } from '../../../shared/onnx/walk.ts';
import { ignore } from '../../../shared/waiting.ts';
import { readText } from '../../home/text-files.ts';
import { checkpointsAmong, isCheckpointFile } from './checkpoint-weights.ts';
import {
  adapterChoice,
  inWords,
  NAMES_IN_A_MESSAGE,
  severalModels,
  type Choice,
} from './choices.ts';
import { chooseGraphs, chooseWeights } from './choose-weights.ts';
import {
  asManifest,
  folderOf,
  isAdapterFile,
  isInside,
  isOnnx,
  modelsAmong,
  SNAPSHOT,
  type Found,
} from './contents.ts';
import { pipelineWith } from './genai-config.ts';
import { chooseGguf } from './gguf/choose.ts';
import { GgufAdapter } from './gguf/model.ts';
import { openNamed } from './gguf/variants.ts';
import { hasImpostorName, refuseImpostor } from './impostors.ts';
import type { ImportRequest } from './job.ts';
import { readPeft } from './lora/peft.ts';
import { besideFile, type ModelFiles } from './model-files.ts';
import type { Source } from './source.ts';
import { bestVariants } from './variants.ts';

type Options = Pick<ImportRequest, 'quantize' | 'only' | 'manifest' | 'pick' | 'base' | 'asGraph'>;

/** Finds what to import from whatever was named: a folder, a graph, its config or its weights. */
export class Chooser {
  private readonly files: ModelFiles;
  /** The folder that was named, or the one that holds the named file. `--pick` is relative to it. */
  private readonly base: string;
  /** The files among which the choice was made. None if the model's own file was named. */
  private considered: readonly string[] = [];

  constructor(
    private readonly source: Source,
    private readonly options: Options,
  ) {
    this.files = source.files;
    this.base = source.files.has(source.picked) ? folderOf(source.picked) : source.picked;
  }

  choose(): Promise<Choice> {
    return this.chooseNamed().catch((error: unknown) => {
      // Only a GGUF file's header tells that it is an adapter.
      if (!(error instanceof GgufAdapter)) throw error;
      return { kind: 'adapter', file: error.header.name, header: error.header };
    });
  }

  private async chooseNamed(): Promise<Choice> {
    const { pick } = this.options;
    const { picked: named, repository } = this.source;
    const exists = (place: string): boolean =>
      this.files.has(place) || this.files.list().some((name) => isInside(place, name));
    if (repository !== undefined && named !== '' && !exists(named)) {
      const message = `"${repository}" has no file or folder "${named}", and no such file is here.`;
      throw new StagecoachError('file_unreadable', message, 'Check the spelling.');
    }
    if (pick === undefined) return this.from(named);
    const picked = besideFile(path.posix.join(this.base, '_'), pick).replace(/^\.$|\/$/, '');
    if (exists(picked)) return this.from(picked);
    const message = `The source has no file or folder "${pick}".`;
    throw new StagecoachError('file_unreadable', message, 'Add it without --pick.', 'pick');
  }

  /** After the import: names the files that a person may wrongly believe to be part of the model. */
  leftOut(choice: Choice): string[] {
    const { files, considered } = this;
    if (choice.kind === 'adapter') return [];
    const variants = new Set('variants' in choice ? choice.variants : []);
    const companions =
      choice.kind === 'gguf'
        ? considered.filter((name) => isCompanion(name) && !files.used.has(name))
        : [];
    // Repositories often hold a checkpoint's exports beside it.
    const isExport = (name: string): boolean =>
      choice.kind === 'checkpoint' && this.source.repository !== undefined && isOnnx(name);
    const unread = considered.filter(
      (name) =>
        !isExport(name) &&
        (/\.(onnx|safetensors|gguf|zip|tar)$/i.test(name) || hasImpostorName(name)) &&
        !companions.includes(name) &&
        !isAdapterFile(name) &&
        !files.used.has(name) &&
        !variants.has(name),
    );
    const beside = besideFile(choice.file, 'adapter_config.json');
    const adapters = this.adaptersAmong([...considered, ...(files.has(beside) ? [beside] : [])]);
    const unlisted = considered.length === 0 ? [] : this.unlisted();
    const say = (what: string, names: readonly string[]): string[] =>
      names.length === 0 ? [] : [`${what}: ${inWords(names)}.`];
    return [
      ...(choice.kind === 'gguf' && choice.note !== undefined ? [choice.note] : []),
      ...say('It uses none of these files, so they were left out', companions.map(this.shown)),
      ...say('These files are not part of it, and were left out', unread.map(this.shown)),
      ...say('It runs without the adapter', adapters),
      ...say('These folders are links or lie too deep, and were not looked into', unlisted),
    ];
  }

  private readonly shown = (name: string): string =>
    path.posix.relative(`/${this.base}`, `/${name}`) || '.';

  private unlisted(): string[] {
    const folders = this.options.only ? [] : this.files.unlisted();
    return folders.filter((name) => isInside(this.base, name)).map(this.shown);
  }

  private adaptersAmong(names: readonly string[]): string[] {
    return uniqueBy(names.filter(isAdapterFile), folderOf).map(this.shown);
  }

  private async from(picked: string): Promise<Choice> {
    const { files } = this;
    if (!files.has(picked)) return this.inFolder(picked);
    if (isAdapterFile(picked)) return { kind: 'adapter', file: picked };
    if (await isGgufFile(files, picked)) {
      this.considered = (this.options.only ?? []).map((name) => path.posix.join(this.base, name));
      const gguf = await openNamed(files, picked, this.source.repository);
      return { kind: 'gguf', file: gguf.header.name, gguf };
    }
    const weightsOf = /^(.+\.onnx)([._]data(_\d+)?)$/i.exec(picked)?.[1];
    if (isOnnx(picked) || weightsOf) return this.ofGraph(weightsOf ?? picked);
    if (isCheckpointFile(picked)) return { kind: 'checkpoint', file: picked };
    const manifest = await asManifest(files, picked);
    if (manifest) return manifest;
    const owner = /\.json$/i.test(picked)
      ? undefined
      : await graphOfWeights(files, picked).catch(ignore);
    if (owner !== undefined) return this.ofGraph(owner);
    if (/\.(json|jinja)$/i.test(picked)) return this.inFolder(folderOf(picked));
    return { kind: 'onnx', file: picked };
  }

  /** One graph of a pipeline stands for the whole, as one file of a checkpoint does. */
  private async ofGraph(file: string): Promise<Choice> {
    const config = this.options.asGraph ? undefined : await pipelineWith(this.files, file);
    return config === undefined ? { kind: 'onnx', file } : { kind: 'pipeline', file: config };
  }

  private async inFolder(folder: string): Promise<Choice> {
    const { files, options } = this;
    const listed = options.only?.map((name) => path.posix.join(this.base, name)) ?? files.list();
    const names = listed.filter((name) => isInside(folder, name));
    this.considered = names;
    const manifestFile = path.posix.join(folder, 'stagecoach.json');
    if (options.manifest !== undefined) return { kind: 'stage_graph', file: manifestFile };
    const models = this.source.quant ? [] : await modelsAmong(files, folder, names);
    const hasModel = models.length > 0 || names.some(isGguf);
    if (names.some(isAdapterFile) && (!hasModel || options.base) && !this.source.quant)
      return this.ofAdapters(folder, names);
    if (models.length === 0) {
      const gguf = await chooseGguf(this.source, names, this.shown);
      if (!gguf) throw await this.nothingIn(folder, names);
      return gguf;
    }
    // As for transformers, a folder that is itself a model is that model, whatever lies below.
    const own = models.filter((model) => model.folder === folder && model.isDescribed);
    const rivals = own.length > 0 ? own : models;
    const adapters = this.adaptersAmong(names);
    const isPicked = options.pick !== undefined;
    if (rivals.length > 1) {
      const graphs = rivals.flatMap(({ weights }) => weights.filter(isOnnx));
      const mayBeStages = rivals.every(
        ({ folder, weights }) => weights.some(isOnnx) && !SNAPSHOT.test(folder),
      );
      if (mayBeStages && isPicked && folder === this.base)
        return chooseGraphs(files, folder, graphs, this.shown);
      const choices = await Promise.all(rivals.map((model) => this.choicesOf(model, folder)));
      const all = { pick: '.', label: 'All of them, as the stages of one model' };
      throw severalModels(
        choices.flat(),
        adapters.map(adapterChoice),
        mayBeStages && folder === this.base ? all : undefined,
      );
    }
    const model = at(rivals, 0);
    const choice =
      model.manifest ??
      (await chooseWeights(files, folder, model.weights, options.quantize, this.shown));
    if (adapters.length === 0 || isPicked) return choice;
    throw await this.baseOrAdapter(this.shown(model.folder), names);
  }

  /** The folder's own adapter. A trainer keeps those of its earlier steps in subfolders. */
  private ofAdapters(folder: string, names: readonly string[]): Choice {
    const all = uniqueBy(names.filter(isAdapterFile), folderOf);
    const file =
      all.find((name) => folderOf(name) === folder) ?? (all.length === 1 ? all[0] : undefined);
    if (file !== undefined) return { kind: 'adapter', file };
    throw severalModels(all.map(this.shown).map(adapterChoice));
  }

  /** The model beside an adapter may be its base, or may have it merged in already. Only the owner knows. */
  private async baseOrAdapter(pick: string, names: readonly string[]): Promise<StagecoachError> {
    const choices: ImportChoice[] = [{ pick, label: 'The model alone, without the adapter' }];
    const problems: string[] = [];
    for (const file of uniqueBy(names.filter(isAdapterFile), folderOf).slice(
      0,
      NAMES_IN_A_MESSAGE,
    )) {
      const shown = this.shown(file);
      try {
        await readPeft(this.files, file, true);
        const label = `The model, and on it the adapter ${shown}`;
        choices.push({ pick: shown, first: { pick }, label }, adapterChoice(shown));
      } catch (error) {
        problems.push(asStagecoachError(error).message);
      }
    }
    return new StagecoachError(
      'choice_needed',
      [
        `The source holds a model and an adapter (${inWords(this.adaptersAmong(names))}).`,
        ...problems,
      ].join(' '),
      `Add the model with --pick ${JSON.stringify(pick)}.` +
        (choices.length > 1
          ? " Then add the source again with --base and the model's name, for the adapter."
          : ''),
      undefined,
      { choices },
    );
  }

  private async choicesOf(
    { folder, manifest, weights }: Found,
    root: string,
  ): Promise<ImportChoice[]> {
    const plain = (name: string): ImportChoice => ({
      pick: this.shown(name),
      label: this.shown(name),
    });
    if (manifest) return [plain(manifest.file)];
    if (folder === root) {
      const { best } = await bestVariants(this.files, weights.filter(isOnnx));
      const checkpoints = await checkpointsAmong(this.files, weights.filter(isCheckpointFile));
      return [...checkpoints, ...best].map(plain);
    }
    const [, cache = '', repository, revision = ''] = SNAPSHOT.exec(folder) ?? [];
    if (revision === '') return [plain(folder)];
    const main = path.posix.join(cache, 'refs/main');
    const isMain =
      this.files.has(main) && readText(await this.files.open(main)).trim() === revision;
    const name = repository?.replace('--', '/') ?? 'The snapshot';
    const label = `${name} at ${revision.slice(0, 7)}${isMain ? ' (main)' : ''}`;
    return [{ pick: this.shown(folder), label }];
  }

  private async nothingIn(folder: string, names: readonly string[]): Promise<StagecoachError> {
    const companion = names.find(isCompanion);
    if (companion !== undefined) await openNamed(this.files, companion, undefined);
    const impostor = names.find(hasImpostorName);
    if (impostor !== undefined) refuseImpostor(undefined, impostor);
    const inner = [...names.filter((name) => /\.zip$/i.test(name)), ...this.unlisted()];
    return new StagecoachError(
      'file_unreadable',
      `No model was found${folder === '' ? '' : ` in "${folder}"`}: there is no .gguf, .onnx, .safetensors or stagecoach.json file.`,
      inner.length > 0
        ? `Add what may hold one by its own path: ${inWords(inner)}.`
        : 'Add the folder that holds one.',
    );
  }
}

/** Ollama's blobs have no extension. The hub is not asked for a file just to see what it is. */
async function isGgufFile(files: ModelFiles, name: string): Promise<boolean> {
  if (isGguf(name)) return true;
  if (files.bytesToFetch(name) > 0 || files.sizeOf(name) < 4) return false;
  return (await files.read(name, 0, 4)).toString() === 'GGUF';
}

/** The graph beside a file that keeps its weights in that file, if there is one. */
async function graphOfWeights(files: ModelFiles, weights: string): Promise<string | undefined> {
  const isBeside = (name: string): boolean =>
    path.posix.dirname(name) === path.posix.dirname(weights);
  for (const graph of files.list().filter((name) => isOnnx(name) && isBeside(name))) {
    const model = await files
      .open(graph)
      .then((file) => readModelFile(file, graph))
      .catch(ignore);
    const locations = model
      ? tensorsIn(model).map((tensor) => externalDataOf(tensor)?.location)
      : [];
    if (locations.includes(path.posix.basename(weights))) return graph;
  }
  return undefined;
}
