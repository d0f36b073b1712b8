// Makes the graph's tensors of those that a checkpoint's files hold. Some are cut from a fused tensor, and
// some are joined from several: experts that are stored one by one, and weights with their scales.
import { isDeepStrictEqual } from 'node:util';
import { StagecoachError } from '../../../shared/errors.ts';
import { at, groupBy, sum } from '../../../shared/lists.ts';
import { bytesOf, elementCount } from '../../../shared/tensor.ts';
import type { Architecture } from '../families/architecture.ts';
import { rowWidthOf, type Rows, type SourceTensor } from '../weights/source-tensor.ts';
import { fileOfEachTensor } from './checkpoint-weights.ts';
import { misfit, uncalledFor, type FileTensors } from './conversion.ts';
import type { ModelFiles } from './model-files.ts';
import { floatsIn, fp8Rows, mxfp4Rows, plainRows, type RowSource } from './published-weights.ts';
import { readSafetensorsHeader, type SafetensorsEntry } from './safetensors.ts';
import { VISION_TOWER } from './tower.ts';

/** What FP8 and MXFP4 add to a weight's name. */
const SUFFIX = /(?<=\.weight|_proj)_(scale|scale_inv|scales|blocks)$/;
/** Other engines round activations and caches to FP8 with these. We keep those more exact. */
const ACTIVATION_SCALE = /[._](input|activation)_scale$|\.[kv]_scale$|\.input_scale_ub$/;
const ONE_EXPERT = /(?<=\.experts)\.(\d+)(?=\.\w+\.weight$)/;

/** What a tensor of the files is a part of. */
interface Role {
  readonly name: string;
  readonly expert?: number;
  readonly isScales: boolean;
  readonly isSkipped: boolean;
  readonly unneeded?: string;
}
type Member = Role & { readonly entry: SafetensorsEntry };

export class CheckpointTensors {
  private readonly headers = new Map<string, Promise<Map<string, Member[]>>>();
  /** By the graph's names, the files that hold a part of each tensor. */
  private holders: Promise<Map<string, Set<string>>> | undefined;

  constructor(
    private readonly architecture: Architecture,
    private readonly files: ModelFiles,
    private readonly names: readonly string[],
  ) {}

  /**
   * A tensor whose parts lie in several files belongs to the first of them. So a download that has been
   * converted is never needed again, and nothing has to wait on the disk for its other parts.
   */
  async read(file: string): Promise<FileTensors> {
    const byName = await this.membersOf(file);
    const tensors: SourceTensor[] = [];
    for (const [name, members] of byName) {
      if (at(members, 0).isSkipped) continue;
      if (!members.some(isPart)) {
        tensors.push(...members.flatMap((member) => this.tensorsOf([member])));
        continue;
      }
      const holders = await this.holdersOf(name, file);
      if (holders[0] !== file) continue;
      const parts: Member[][] = [];
      for (const holder of holders) parts.push((await this.membersOf(holder)).get(name) ?? []);
      tensors.push(...this.tensorsOf(parts.flat()));
    }
    const unneeded = [...byName.values()].flatMap((members) => at(members, 0).unneeded ?? []);
    const tower = [...byName.values()]
      .flat()
      .filter((member) => member.unneeded === VISION_TOWER)
      .map(({ entry }) => ({ ...entry, type: entry.dtype }));
    return { tensors, unneeded: [...new Set(unneeded)], tower };
  }

  /** For each file, the later ones that are fetched by the time it has been converted. It downloads no weights. */
  async fetchedAhead(): Promise<Map<string, string[]>> {
    const { architecture, files, names } = this;
    const hasParts =
      architecture.publishedFormat !== undefined ||
      [...architecture.shapes.keys()].some((name) => name.includes('.experts.'));
    if (!hasParts || names.every((name) => files.bytesToFetch(name) === 0)) return new Map();
    // Without an index, only the files themselves tell where a tensor's parts are.
    const groups = [...((await this.holdersByIndex())?.values() ?? [new Set(names)])];
    const fetched = new Set<string>();
    return new Map(
      names.map((name, place) => {
        for (const holders of groups)
          if (holders.has(name)) for (const holder of holders) fetched.add(holder);
        return [name, names.slice(place + 1).filter((later) => fetched.has(later))];
      }),
    );
  }

  private roleOf(stored: string): Role {
    const [, suffix] = SUFFIX.exec(stored) ?? [];
    const { name, isSkipped, unneeded } = this.architecture.identify(stored.replace(SUFFIX, ''));
    const [, expert] = ONE_EXPERT.exec(name) ?? [];
    return {
      name: name.replace(ONE_EXPERT, ''),
      expert: expert === undefined ? undefined : Number(expert),
      isScales: suffix !== undefined && suffix !== 'blocks',
      isSkipped: isSkipped || ACTIVATION_SCALE.test(stored),
      unneeded,
    };
  }

  /** A file's tensors, by the graph's names. */
  private membersOf(file: string): Promise<Map<string, Member[]>> {
    const read = async (): Promise<Map<string, Member[]>> => {
      const entries = await readSafetensorsHeader(await this.files.open(file), file);
      const members = entries.map((entry) => ({ ...this.roleOf(entry.name), entry }));
      return groupBy(members, ({ name }) => name);
    };
    const members = this.headers.get(file) ?? read();
    this.headers.set(file, members);
    return members;
  }

  /** In the order in which they are converted. */
  private async holdersOf(name: string, file: string): Promise<string[]> {
    if (this.names.length === 1) return [file];
    const holders = (await (this.holders ??= this.findHolders())).get(name);
    return this.names.filter((other) => other === file || holders?.has(other));
  }

  /** The index tells without a download. Files that are here tell more surely. */
  private async findHolders(): Promise<Map<string, Set<string>>> {
    const { files, names } = this;
    const isHere = names.every((name) => files.bytesToFetch(name) === 0);
    const listed = isHere ? undefined : await this.holdersByIndex();
    if (listed) return listed;
    const held: [string, string][] = [];
    for (const file of names)
      for (const name of (await this.membersOf(file)).keys()) held.push([name, file]);
    return filesByName(held);
  }

  private async holdersByIndex(): Promise<Map<string, Set<string>> | undefined> {
    const index = await fileOfEachTensor(this.files, this.names);
    return index && filesByName([...index].map(([one, file]) => [this.roleOf(one).name, file]));
  }

  /** `members` are all the parts of one name. */
  private tensorsOf(members: readonly Member[]): SourceTensor[] {
    const { architecture } = this;
    const { name, expert } = at(members, 0);
    if (expert !== undefined) return [this.stackOf(name, members)];
    const [weights, scales] = pairOf(members);
    const parts = architecture.partsOf(name)?.map((part) => part.name) ?? [name];
    const shapes = parts.map((part) => architecture.shapes.get(part));
    const isMxfp4 = scales !== undefined && weights.name.endsWith('_blocks');
    if (isMxfp4 && architecture.publishedFormat?.kind !== 'mxfp4')
      throw incomplete(
        `"${weights.name}" is MXFP4, but config.json has no such "quantization_config".`,
      );
    const source = isMxfp4 ? mxfp4Rows(weights, scales) : this.rowsOf(weights, scales);
    // The tensors that transformers' experts read as they are stored have no ".weight".
    const interleaves = architecture.interleavesExperts && /_proj(_\w+)?$/.test(weights.name);
    // The conversion checks a tensor that stays whole, and names one that is unknown.
    if (!shapes.every((shape) => shape !== undefined) || (parts.length === 1 && !interleaves))
      return [whole(name, source)];

    const shape = at(shapes, 0);
    const isBias = name.endsWith('.bias');
    const axis = shape.length - (isBias ? 1 : 2);
    const counts = shapes.map((own) => at(own, axis));
    const joined = shape.with(axis, sum(counts));
    const isTransposed = interleaves && !isMxfp4 && !isBias;
    const expected = isTransposed ? [at(joined, 0), at(joined, 2), at(joined, 1)] : joined;
    if (!isDeepStrictEqual(source.shape, expected) || (isBias && !interleaves))
      throw misfit(weights.name, `has the shape [${source.shape.join(', ')}]`, { shape: expected });
    return parts.map((part, index) => {
      const own = { name: part, shape: at(shapes, index) };
      const alternating = [index, parts.length] as const;
      if (!interleaves) return { ...own, pieces: () => band(source, counts, index) };
      if (isMxfp4) return whole(part, mxfp4Rows(weights, scales, alternating));
      return { ...own, pieces: () => alternateColumns(source, alternating) };
    });
  }

  private rowsOf(weights: SafetensorsEntry, scales: SafetensorsEntry | undefined): RowSource {
    if (scales) return fp8Rows(weights, scales, this.architecture.publishedFormat);
    if (weights.dtype === 'F8_E4M3' || weights.name.endsWith('_blocks'))
      throw incomplete(`The scales of the tensor "${weights.name}" are missing.`);
    return plainRows(weights);
  }

  private stackOf(name: string, members: readonly Member[]): SourceTensor {
    const shape = this.architecture.shapes.get(name) ?? [];
    const [count = 0, ...matrix] = shape;
    const extra = members.find(({ expert = count }) => expert >= count);
    if (extra) throw uncalledFor(extra.entry.name);
    const byExpert = groupBy(members, ({ expert }) => expert);
    const experts = Array.from({ length: count }, (_, expert) => {
      const own = byExpert.get(expert);
      if (!own) throw misfit(name, `lacks expert ${expert}`, { shape });
      const [weights, scales] = pairOf(own);
      if (isDeepStrictEqual(weights.shape, matrix)) return this.rowsOf(weights, scales);
      throw misfit(weights.name, `has the shape [${weights.shape.join(', ')}]`, { shape: matrix });
    });
    return {
      name,
      shape,
      async *pieces(): AsyncGenerator<Rows> {
        for (const expert of experts) yield* expert.rows(0, at(matrix, 0));
      },
    };
  }
}

function filesByName(held: readonly [name: string, file: string][]): Map<string, Set<string>> {
  const holders = new Map<string, Set<string>>();
  for (const [name, file] of held)
    holders.set(name, (holders.get(name) ?? new Set<string>()).add(file));
  return holders;
}

/** Whether it needs other tensors of the files to become one of the graph's. */
function isPart({ expert, isScales, entry }: Member): boolean {
  return expert !== undefined || isScales || entry.dtype === 'F8_E4M3' || entry.dtype === 'U8';
}

function pairOf(members: readonly Member[]): [SafetensorsEntry, SafetensorsEntry | undefined] {
  const [weights = [], scales = []] = [false, true].map((isScales) =>
    members.filter((member) => member.isScales === isScales).map(({ entry }) => entry),
  );
  const repeated = weights[1] ?? scales[1];
  if (repeated) throw incomplete(`The checkpoint has the tensor "${repeated.name}" twice.`);
  if (weights[0]) return [weights[0], scales[0]];
  throw incomplete(`The weights that "${at(scales, 0).name}" scales are missing.`);
}

function incomplete(message: string): StagecoachError {
  const remedy = 'Check that all the safetensors files are there, and come from the same save.';
  return new StagecoachError('file_damaged', message, remedy);
}

function whole(name: string, source: RowSource): SourceTensor {
  const { shape } = source;
  return { name, shape, pieces: () => source.rows(0, elementCount(shape) / rowWidthOf(shape)) };
}

/** Each matrix consists of bands with these counts of rows. This reads one band of each. */
async function* band(
  source: RowSource,
  counts: readonly number[],
  index: number,
): AsyncGenerator<Rows> {
  const before = sum(counts.slice(0, index));
  for (let matrix = 0; matrix < elementCount(source.shape.slice(0, -2)); matrix++)
    yield* source.rows(matrix * sum(counts) + before, at(counts, index));
}

/** A transposition by squares of this size stays in the processor's cache. */
const SQUARE = 32;

/** Makes a row of every `step`th column of each expert's matrix. An expert's biases stay one row. */
async function* alternateColumns(
  source: RowSource,
  [offset, step]: readonly [number, number],
): AsyncGenerator<Rows> {
  const { shape } = source;
  const [height, width] = [shape.length === 3 ? at(shape, 1) : 1, rowWidthOf(shape)];
  const taken = width / step;
  const result = new Float32Array(taken * height);
  for (let expert = 0; expert < at(shape, 0); expert++) {
    const values = await floatsIn(source, expert * height, height);
    for (let top = 0; top < height; top += SQUARE) {
      const bottom = Math.min(top + SQUARE, height);
      for (let column = 0; column < taken; column++)
        for (let row = top; row < bottom; row++)
          result[column * height + row] = values[row * width + offset + column * step] ?? 0;
    }
    const rowWidth = shape.length === 3 ? height : taken;
    yield { type: 'F32', count: result.length / rowWidth, width: rowWidth, bytes: bytesOf(result) };
  }
}
