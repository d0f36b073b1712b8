// Nearly all of a tokenizer.json is its model: the vocabulary and the merges. Only the library reads
// those. As JavaScript values they would take ten times their size, so they stay text.
import type { TokenizerDescription } from './tokenizer-config.ts';

const [SPACE, QUOTE, COMMA, BACKSLASH] = [0x20, 0x22, 0x2c, 0x5c];
const [OPEN_ARRAY, CLOSE_ARRAY, OPEN_OBJECT, CLOSE_OBJECT] = [0x5b, 0x5d, 0x7b, 0x7d];
const MODEL_KEY = Buffer.from('"model":');

export interface TokenizerFile {
  /** All but the model. */
  readonly description: TokenizerDescription;
  /** The text of a tokenizer.json with this model, and all else from `description`. */
  readonly withDescription: (description: object) => string;
}

/** Removes the space between values, in place. Returns where each member of the outermost object ends. */
function compact(bytes: Buffer): number[] {
  const ends: number[] = [];
  let [depth, length, isInString] = [0, 0, false];
  for (let index = 0; index < bytes.length; index++) {
    const byte = bytes[index] ?? 0;
    if (!isInString && byte <= SPACE) continue;
    bytes[length++] = byte;
    if (byte === QUOTE) isInString = !isInString;
    else if (byte === BACKSLASH) bytes[length++] = bytes[++index] ?? 0;
    else if (isInString) continue;
    else if (byte === OPEN_ARRAY || byte === OPEN_OBJECT) depth += 1;
    else if (
      byte === CLOSE_ARRAY || byte === CLOSE_OBJECT ? depth-- === 1 : byte === COMMA && depth === 1
    )
      ends.push(length - 1);
  }
  return ends;
}

/** It overwrites `bytes`. The model's syntax is left to the library. */
export function splitTokenizerFile(bytes: Buffer): TokenizerFile {
  const members = compact(bytes).map((end, index, ends) =>
    bytes.subarray((ends[index - 1] ?? 0) + 1, end),
  );
  const model = members.findLast((member) =>
    MODEL_KEY.equals(member.subarray(0, MODEL_KEY.length)),
  );
  const others = members.filter((member) => member !== model);
  return {
    description: JSON.parse(`{${others.join()}}`) as TokenizerDescription,
    withDescription(description) {
      const json = JSON.stringify(description);
      if (!model) return json;
      const [head, tail] = [Buffer.from(`${json.slice(0, -1)},`), Buffer.from('}')];
      return Buffer.concat([head, model, tail]).toString();
    },
  };
}
