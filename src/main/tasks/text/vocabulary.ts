import path from 'node:path';
import { Tokenizer } from 'tokenizers';
import { Blobs } from '../../models/blobs.ts';
import { removingMarks, type AddedToken } from './control-tokens.ts';
import { addedTokens, configured, stepsOf, type TokenizerConfig } from './tokenizer-config.ts';
import { splitTokenizerFile } from './tokenizer-file.ts';

/** The paths of two blobs: a tokenizer.json and a tokenizer_config.json. */
export interface TokenizerFiles {
  readonly tokenizerFile: string;
  readonly configFile: string;
}

/** A model's tokenizer. It is a stranger's program, so only child processes load one. */
export interface Vocabulary {
  readonly tokenizer: Tokenizer;
  readonly config: TokenizerConfig;
  /** The tokens that are matched whole, before the rest of a text is split. */
  readonly added: ReadonlySet<number>;
  readonly special: ReadonlySet<number>;
  readonly addedTokens: readonly AddedToken[];
  /** Whether a text is its tokens' bytes and nothing else. */
  readonly isPlainBytes: boolean;
  /** A token as the vocabulary spells it. Empty for an id beyond it. */
  readonly tokenOf: (id: number) => string;
  /** A token's bytes in the midst of a text. Empty for an id beyond the vocabulary. */
  readonly bytesOf: (id: number) => Buffer;
  /** Keeps special tokens, and passes over ids beyond the vocabulary. */
  readonly decode: (ids: readonly number[]) => string;
}

/** Byte-level tokenizers write a printable byte as itself, and the others as characters from U+0100 on. */
const BYTES = new Map<string, number>();
for (let byte = 0, spare = 256; byte < 256; byte++) {
  const isPrintable = (byte > 32 && byte < 127) || (byte > 160 && byte !== 173);
  BYTES.set(String.fromCharCode(isPrintable ? byte : spare++), byte);
}

function fromByteLevel(token: string): Buffer {
  const bytes = Array.from(token, (character) => BYTES.get(character) ?? -1);
  return bytes.includes(-1) ? Buffer.from(token) : Buffer.from(bytes);
}

/** Tokenizers with a byte fallback write a byte as <0xE2>. */
const hexOf = (token: string): string | undefined => /^<0x([\dA-F]{2})>$/i.exec(token)?.[1];

/**
 * Turns each run of such tokens into its text. The library gives up on a whole run if one character in
 * it is broken, which is common at either end of the few tokens that a stream decodes at a time.
 */
function withBytesJoined(tokens: readonly string[]): string[] {
  const joined: string[] = [];
  let run = '';
  for (const [index, token] of tokens.entries()) {
    const hex = hexOf(token);
    run = hex ? run + hex : '';
    if (!hex) joined.push(token);
    else if (!hexOf(tokens[index + 1] ?? '')) joined.push(Buffer.from(run, 'hex').toString());
  }
  return joined;
}

/** `file` holds a tokenizer.json, and is overwritten. */
export function vocabularyOf(file: Buffer, config: TokenizerConfig): Vocabulary {
  const { description, withDescription } = splitTokenizerFile(file);
  const whole = configured(description, config);
  const forChat = config.chat_template ? removingMarks(whole) : {};
  const tokenizer = Tokenizer.fromString(withDescription({ ...whole, ...forChat }));
  const added = addedTokens(description, config).map((token) => ({
    ...token,
    place: tokenizer.tokenToId(token.content) ?? -1,
  }));
  const idsOf = (tokens: typeof added): Set<number> =>
    new Set(tokens.flatMap(({ id, place }) => [place, id ?? place]));
  const addedIds = idsOf(added);
  // The library numbers added tokens anew. Where the file has another id, the model may still write that.
  const places = new Map(added.map(({ id, place }) => [id, place]));
  const decoder = tokenizer.getDecoder();
  const steps = stepsOf(description.decoder).map(({ type }) => type);
  const isPlainBytes = steps.join() === 'ByteLevel';
  const tokenOf = (id: number): string => tokenizer.idToToken(places.get(id) ?? id) ?? '';
  const bytesOf = (id: number): Buffer => {
    const token = tokenOf(id);
    if (steps.includes('ByteLevel'))
      return addedIds.has(id) ? Buffer.from(token) : fromByteLevel(token);
    const hex = hexOf(token);
    return hex ? Buffer.from(hex, 'hex') : Buffer.from(token.replaceAll('▁', ' '));
  };
  return {
    tokenizer,
    config,
    added: addedIds,
    special: idsOf(added.filter(({ special }) => special)),
    addedTokens: added.map((token) => ({ normalized: false, ...token, id: token.place })),
    isPlainBytes,
    tokenOf,
    bytesOf,
    decode(ids) {
      // The library would read the "é" of an added token as the byte that it stands for in others.
      if (isPlainBytes) return Buffer.concat(ids.map(bytesOf)).toString();
      const pieces = ids.map(tokenOf).filter((token) => token !== '');
      if (!decoder) return pieces.join(' ');
      return decoder.decode(steps.includes('ByteFallback') ? withBytesJoined(pieces) : pieces);
    },
  };
}

/** Fails with `file_damaged` unless both files have their hashes. */
export async function readVocabulary(files: TokenizerFiles): Promise<Vocabulary> {
  const read = (file: string): Promise<Buffer> =>
    new Blobs(path.dirname(file)).read(path.basename(file));
  const config = JSON.parse((await read(files.configFile)).toString()) as TokenizerConfig;
  return vocabularyOf(await read(files.tokenizerFile), config);
}
