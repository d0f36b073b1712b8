import fs from 'node:fs';
import { Tokenizer } from '@huggingface/tokenizers';

export interface TokenizerFiles {
  readonly tokenizerFile: string;
  readonly configFile: string;
}

/** A model's tokenizer. It is a stranger's program, so only child processes load one. */
export interface Vocabulary {
  readonly tokenizer: Tokenizer;
  readonly config: Record<string, unknown>;
  readonly special: ReadonlySet<number>;
  /** Whether a text is its tokens' bytes and nothing else. */
  readonly isPlainBytes: boolean;
  /** A token's bytes in the midst of a text. None for an id beyond the vocabulary, as a wide head has. */
  readonly bytesOf: (id: number) => Buffer;
}

/** Byte-level tokenizers write each byte as one printable character. */
const BYTE_CHARACTERS = ((): string[] => {
  let spare = 256;
  const isPrintable = (byte: number): boolean =>
    (byte > 32 && byte < 127) || (byte > 160 && byte !== 173);
  return Array.from({ length: 256 }, (_, byte) =>
    String.fromCharCode(isPrintable(byte) ? byte : spare++),
  );
})();
const BYTES = new Map(BYTE_CHARACTERS.map((character, byte) => [character, byte]));

export function asByteLevel(bytes: Uint8Array): string {
  return Array.from(bytes, (byte) => BYTE_CHARACTERS[byte]).join('');
}

export function readVocabulary({ tokenizerFile, configFile }: TokenizerFiles): Vocabulary {
  const read = (file: string): Record<string, unknown> =>
    JSON.parse(fs.readFileSync(file, 'utf8')) as Record<string, unknown>;
  const [description, config] = [read(tokenizerFile), read(configFile)];
  const tokenizer = new Tokenizer(description, config);
  const added = tokenizer.get_added_tokens_decoder();
  const listed: unknown[] = [config.additional_special_tokens].flat();
  const special = [...added].filter(([, token]) => token.special || listed.includes(token.content));
  const isByteLevel = JSON.stringify(description.decoder ?? null).includes('"ByteLevel"');
  return {
    tokenizer,
    config,
    isPlainBytes: (description.decoder as { type?: unknown } | null)?.type === 'ByteLevel',
    special: new Set(special.map(([id]) => id)),
    bytesOf(id) {
      const token = tokenizer.id_to_token(id) ?? '';
      if (added.has(id)) return Buffer.from(token);
      if (isByteLevel)
        return Buffer.from(Array.from(token, (character) => BYTES.get(character) ?? 0));
      const byte = /^<0x([\dA-F]{2})>$/i.exec(token)?.[1];
      return byte ? Buffer.from(byte, 'hex') : Buffer.from(token.replaceAll('▁', ' '));
    },
  };
}
