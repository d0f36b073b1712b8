// The pictures of a chat: from data URLs to their places in the prompt, and through the vision tower.
import { createHash } from 'node:crypto';
import { LRUCache } from 'lru-cache';
import { MOST_PICTURES } from '../../shared/conversations.ts';
import { MOST_PICTURE_TOKENS } from '../../shared/decoder/state.ts';
import { StagecoachError } from '../../shared/errors.ts';
import { at } from '../../shared/lists.ts';
import { MIB } from '../../shared/sizes.ts';
import { tensorOf } from '../../shared/tensor-values.ts';
import { bytesOf, describeTensor, findTensor, type Tensor } from '../../shared/tensor.ts';
import type { Engine } from '../engine/engine.ts';
import type { PromptPicture } from '../engine/prefix-cache.ts';
import { isDecoder, type LanguageManifest, type Manifest, type Model } from '../models/manifest.ts';
import { TOWER_PORTS, type Pictures } from '../models/pictures.ts';
import type { UseOptions } from '../placement/routes.ts';
import type { MediaProgram } from './media/media-program.ts';
import type { Grid } from './media/pictures/patches.ts';
import type { Attachment, Message } from './text/chat-fields.ts';
import type { PicturePlace } from './text/picture-marks.ts';
import { invalidField, type GenerationRequest } from './text/request.ts';

export const IMAGE_TEXT_TO_TEXT = {
  name: 'image-text-to-text',
  supports: (manifest: Manifest): boolean => isDecoder(manifest) && !!manifest.pictures,
} as const;

/**
 * By OpenAI's `detail`, for a tower that takes a picture at about its own size. Its time grows with the
 * square of the tokens, and its processor alone would give a phone's photo more than the context holds.
 */
const MOST_TOKENS = new Map([
  ['low', 256],
  ['auto', 1024],
  ['high', MOST_PICTURE_TOKENS],
  ['original', MOST_PICTURE_TOKENS],
]);
const DATA_URL = /^data:[^,]{0,200};base64,/i;

/** A picture whose size in tokens is known. */
interface Measured {
  readonly bytes: Uint8Array;
  readonly grid: Grid;
  /** Names it in an error. */
  readonly field: string;
}

/** The same, with its place in a prompt. */
export type ChatPicture = Measured & Pick<PromptPicture, 'start' | 'length'>;

/** A chat sends its earlier pictures with every turn, and the tower takes seconds for each. */
export class PictureCache extends LRUCache<string, Tensor> {
  constructor() {
    const sizeCalculation = ({ data }: Tensor): number => data.length;
    super({
      maxSize: 128 * MIB,
      sizeCalculation,
      ttl: 30 * 60_000,
      ttlAutopurge: true,
      updateAgeOnGet: true,
    });
  }
}

function bytesIn({ url }: Attachment, field: string): Buffer {
  const [header] = DATA_URL.exec(url) ?? [];
  if (header === undefined) {
    throw new StagecoachError(
      'invalid_request',
      `Picture ${field} is no data URL in base64, and Stagecoach fetches no URL and opens no file for a request.`,
      'Send the picture itself, as "data:image/png;base64,…".',
      'messages',
    );
  }
  const data = url.slice(header.length);
  // Node's decoder would skip what is not base64.
  if (/[^\w+/=\s-]/.test(data)) throw invalidField('messages', `Picture ${field} is not base64.`);
  return Buffer.from(data, 'base64');
}

/** Says which of a request's pictures an error is about. */
function naming(field: string): (error: unknown) => never {
  return (error) => {
    if (!(error instanceof StagecoachError) || !error.code.startsWith('media_')) throw error;
    const message = `Picture ${field} can't be used. ${error.message}`;
    throw new StagecoachError(error.code, message, error.remedy, 'messages');
  };
}

/** One request's pictures. */
export class ChatPictures {
  constructor(
    private readonly parts: { engine: Engine; media: MediaProgram; cache: PictureCache },
    private readonly model: Model<LanguageManifest>,
    /** As with prefixes, only requests of one scope share embeddings. */
    private readonly options: UseOptions & { readonly cacheScope: string | undefined },
  ) {}

  /** Reads no more of the picture than its header. */
  async read(attachment: Attachment, field: string): Promise<Measured> {
    const { patching } = this.settings();
    const mostTokens = MOST_TOKENS.get(attachment.detail ?? 'auto');
    if (mostTokens === undefined)
      throw invalidField(
        'messages',
        `The "detail" of picture ${field} is none of: ${[...MOST_TOKENS.keys()].join(', ')}.`,
      );
    const bytes = bytesIn(attachment, field);
    const grid = await this.parts.media
      .run('measurePicture', { bytes, patching, mostTokens }, this.options.signal)
      .catch(naming(field));
    return { bytes, grid, field };
  }

  /** Gives each picture its embeddings. */
  async encode(pictures: readonly ChatPicture[]): Promise<PromptPicture[]> {
    const { cache } = this.parts;
    const { cacheScope, onProgress } = this.options;
    const encoded: PromptPicture[] = [];
    for (const [index, picture] of pictures.entries()) {
      const { bytes, grid, start, length } = picture;
      const digest = createHash('sha256')
        .update(JSON.stringify([this.model.id, cacheScope, grid]))
        .update(bytes)
        .digest();
      const key = digest.toString('hex');
      let embeddings = cache.get(key);
      if (!embeddings) {
        const which =
          pictures.length > 1 ? `picture ${index + 1} of ${pictures.length}` : 'the picture';
        embeddings = await this.throughTower(picture, () =>
          onProgress?.({ text: `Looking at ${which}` }),
        );
        if (cacheScope !== undefined) cache.set(key, embeddings);
      }
      const isWhole = this.settings().bidirectional !== undefined;
      encoded.push({ start, length, columns: grid.columns, isWhole, digest, embeddings });
    }
    return encoded;
  }

  private async throughTower(
    { bytes, grid, field, length }: ChatPicture,
    onStart: () => void,
  ): Promise<Tensor> {
    const { engine, media } = this.parts;
    const { signal, onProgress } = this.options;
    const { patching } = this.settings();
    onStart();
    const { patches, rows, columns } = await media
      .run('cutPatches', { bytes, patching, grid }, signal)
      .catch(naming(field));
    const shape = [1, length, patching.merge ** 2];
    const inputs: Tensor[] = [
      {
        ...{ name: TOWER_PORTS.patches, dtype: 'float32', data: bytesOf(patches) },
        shape: [...shape, 3 * patching.patch ** 2],
      },
      tensorOf(TOWER_PORTS.rows, 'int64', shape, rows),
      tensorOf(TOWER_PORTS.columns, 'int64', shape, columns),
    ];
    const outputs = await engine.encode(this.model, inputs, { signal, onProgress });
    const embeddings = findTensor(outputs, TOWER_PORTS.embeddings);
    const { dtype, shape: given, data } = embeddings;
    if (
      dtype !== 'float32' ||
      given.join() !== [1, length, this.model.manifest.hidden_size].join()
    ) {
      const message = `The vision tower gave ${describeTensor(embeddings)} for ${length} tokens.`;
      throw new StagecoachError('runtime_error', message, 'Add the model again.');
    }
    // A copy, since the tensor may be a view of a whole frame.
    return { ...embeddings, data: new Uint8Array(data) };
  }

  private settings(): Pictures {
    const { name, manifest } = this.model;
    if (manifest.pictures) return manifest.pictures;
    throw new StagecoachError(
      'wrong_model_kind',
      `"${name}" takes only text, and the messages have a picture.`,
      'Use a model with the task image-text-to-text: Qwen3.5, Gemma 3 from 4B on, or Gemma 4. Add one again if it was added without its vision tower or its mmproj file.',
      'messages',
    );
  }
}

/** Each message's pictures. */
export async function readPictures(
  { request, pictures }: { request: GenerationRequest; pictures?: Pick<ChatPictures, 'read'> },
  messages: readonly Message[],
): Promise<Measured[][]> {
  const count = messages.flatMap(({ attachments = [] }) => attachments).length;
  if (count === 0) return [];
  if (!pictures) throw invalidField('messages', 'This route takes no pictures.');
  if (request.echo) throw invalidField('echo', 'A prompt with pictures has no "echo".');
  if (count > MOST_PICTURES)
    throw invalidField(
      'messages',
      `The messages have ${count} pictures; the limit is ${MOST_PICTURES}.`,
    );
  const measured = messages.map((): Measured[] => []);
  for (const [index, { attachments = [] }] of messages.entries())
    for (const [own, attachment] of attachments.entries())
      at(measured, index).push(
        await pictures.read(attachment, `${own + 1} of message ${index + 1}`),
      );
  return measured;
}

/** Makes room for each picture's tokens. They repeat the token that begins it, which no penalty then newly sees. */
export function placePictures(
  tokens: readonly number[],
  places: readonly PicturePlace[],
  measured: readonly (readonly Measured[])[],
): { ids: number[]; pictures: ChatPicture[] } {
  const pictures: ChatPicture[] = [];
  let [ids, taken]: [number[], number] = [[], 0];
  for (const { address, before } of places) {
    const picture = at(at(measured, address[0]), address[1]);
    const length = picture.grid.rows * picture.grid.columns;
    ids = ids.concat(tokens.slice(taken, before));
    pictures.push({ ...picture, start: ids.length, length });
    ids = ids.concat(new Array<number>(length).fill(at(tokens, before - 1)));
    taken = before;
  }
  return { ids: ids.concat(tokens.slice(taken)), pictures };
}
