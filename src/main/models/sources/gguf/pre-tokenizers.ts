// A GGUF file only names the rule by which its byte-level tokenizer splits a text into words. These are
// the rules of the original tokenizers, in the terms of tokenizer.json.

export interface PreTokenizer {
  readonly steps: readonly object[];
  /** Whether a text is first put into Unicode's composed form, NFC. */
  readonly composes?: boolean;
  /** Whether a word that is a token is taken whole, whatever the merges would make of it. */
  readonly ignoresMerges?: boolean;
  /** For a file that doesn't say whether a text begins with the BOS token. */
  readonly addsBos?: boolean;
}

const { raw } = String;
const CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const BEFORE_WORD = raw`[^\r\n\p{L}\p{N}]?`;
const SPACE = raw`\s*[\r\n]+|\s+(?!\S)|\s+`;
const UPPER = raw`[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]`;
const LOWER = raw`[\p{Ll}\p{Lm}\p{Lo}\p{M}]`;

const byteLevel = (splits: boolean): object => ({
  type: 'ByteLevel',
  add_prefix_space: false,
  trim_offsets: true,
  use_regex: splits,
});

function splitInto(...words: string[]): object[] {
  const pattern = { Regex: [...words, SPACE].join('|') };
  return [{ type: 'Split', pattern, behavior: 'Isolated', invert: false }, byteLevel(false)];
}

/** As GPT-4 splits. A number is cut into pieces of up to `digits`. */
function byLetters(digits: number, letters = raw`\p{L}`): object[] {
  return splitInto(
    CONTRACTION,
    `${BEFORE_WORD}[${letters}]+`,
    raw`\p{N}{1,${digits}}`,
    raw` ?[^\s${letters}\p{N}]+[\r\n]*`,
  );
}

/** As GPT-4o splits: a capital after a small letter begins a new word. */
function byCase(digits: number, ending = ''): object[] {
  return splitInto(
    `${BEFORE_WORD}${UPPER}*${LOWER}+${ending}`,
    `${BEFORE_WORD}${UPPER}+${LOWER}*${ending}`,
    raw`\p{N}{1,${digits}}`,
    raw` ?[^\s\p{L}\p{N}]+[\r\n/]*`,
  );
}

/** Each with the values of `tokenizer.ggml.pre` that mean it. */
const RULES: [names: string[], PreTokenizer][] = [
  [['gpt-2', 'granite-docling'], { steps: [byteLevel(true)] }],
  [
    ['smollm', 'starcoder', 'refact'],
    { steps: [{ type: 'Digits', individual_digits: true }, byteLevel(true)] },
  ],
  [
    ['llama-bpe', 'llama3', 'llama-v3', 'lfm2'],
    { steps: byLetters(3), ignoresMerges: true, addsBos: true },
  ],
  [['smaug-bpe'], { steps: byLetters(3), ignoresMerges: true }],
  [['dbrx'], { steps: byLetters(3) }],
  [['qwen2', 'deepseek-r1-qwen'], { steps: byLetters(1), composes: true }],
  [['qwen35'], { steps: byLetters(1, raw`\p{L}\p{M}`), composes: true }],
  [['tekken', 'pixtral'], { steps: byCase(1), ignoresMerges: true, addsBos: true }],
  [['gpt-4o'], { steps: byCase(3, `${CONTRACTION}?`), ignoresMerges: true }],
];

export const PRE_TOKENIZERS: ReadonlyMap<string, PreTokenizer> = new Map(
  RULES.flatMap(([names, rule]) => names.map((name) => [name, rule] as const)),
);
