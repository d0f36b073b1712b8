// Tiny Whispers with seeded random weights, whose windows last two seconds, and sounds for them.
// scripts/record-whisper.py records transformers' answers in fixtures/whisper.json.
import { wavOf } from './sounds.ts';
import { byteTokenizer, safetensors, seededRandom } from './tiny-checkpoint.ts';
import { Drawing } from './tiny-family.ts';

const SPECIAL = [
  ...['endoftext', 'startoftranscript', 'en', 'de', 'fr', 'translate', 'transcribe'],
  ...['startoflm', 'startofprev', 'nospeech', 'notimestamps'],
];
export const idOf = (name: string) => 256 + SPECIAL.indexOf(name);
export const FIRST_TIMESTAMP = idOf('notimestamps') + 1;
const [WIDTH, POSITIONS, CONTEXT] = [64, 100, 64];
const VOCABULARY = FIRST_TIMESTAMP + POSITIONS + 1;
const LAYERS = { encoder: 2, decoder: 4 };

function weightsOf(bins: number) {
  const drawing = new Drawing();
  const norm = (name: string) => {
    drawing.norm(name, WIDTH);
    drawing.values(`${name}.bias`, [WIDTH], 0, 0.1);
  };
  const attention = (name: string) => {
    norm(`${name}_layer_norm`);
    // Large queries make attention sharp, so that a wrong key or position shows.
    drawing.matrix(`${name}.q_proj.weight`, [WIDTH, WIDTH], 3);
    drawing.values(`${name}.q_proj.bias`, [WIDTH], 0, 0.3);
    for (const part of ['k', 'v', 'out'])
      drawing.linear(`${name}.${part}_proj`, WIDTH, WIDTH, part !== 'k');
  };
  for (const [name, channels] of [
    ['conv1', bins],
    ['conv2', WIDTH],
  ] as const) {
    drawing.values(`model.encoder.${name}.weight`, [WIDTH, channels, 3], 0, 0.3);
    drawing.values(`model.encoder.${name}.bias`, [WIDTH], 0, 0.3);
  }
  drawing.values('model.encoder.embed_positions.weight', [POSITIONS, WIDTH], 0, 0.5);
  drawing.values('model.decoder.embed_positions.weight', [CONTEXT, WIDTH], 0, 1.5);
  drawing.values('model.decoder.embed_tokens.weight', [VOCABULARY, WIDTH], 0, 1.5);
  for (const [half, count] of Object.entries(LAYERS)) {
    for (let index = 0; index < count; index++) {
      const layer = `model.${half}.layers.${index}`;
      attention(`${layer}.self_attn`);
      if (half === 'decoder') attention(`${layer}.encoder_attn`);
      norm(`${layer}.final_layer_norm`);
      drawing.linear(`${layer}.fc1`, 128, WIDTH, true);
      drawing.linear(`${layer}.fc2`, WIDTH, 128, true);
    }
    norm(`model.${half}.layer_norm`);
  }
  // It has either sign, or the tied head would only repeat the last token.
  drawing.values('model.decoder.layer_norm.weight', [WIDTH], 0, 1);
  return drawing.weights;
}

export const WHISPERS = {
  multilingual: { bins: 80, isMultilingual: true },
  english: { bins: 128, isMultilingual: false },
};

/** A checkpoint's files, by their names. */
export function tinyWhisper({ bins, isMultilingual } = WHISPERS.multilingual) {
  const tokenizer = byteTokenizer();
  const [flags] = tokenizer.added_tokens;
  const added = SPECIAL.map((name) => ({ ...flags, id: idOf(name), content: `<|${name}|>` }));
  const end = idOf('endoftext');
  const ids = {
    ...{ bos_token_id: end, eos_token_id: end, pad_token_id: end },
    decoder_start_token_id: idOf('startoftranscript'),
  };
  const ofHalves = Object.entries(LAYERS).flatMap(([half, count]) => [
    [`${half}_layers`, count],
    [`${half}_attention_heads`, 4],
    [`${half}_ffn_dim`, 128],
  ]);
  return {
    'config.json': {
      ...{ model_type: 'whisper', architectures: ['WhisperForConditionalGeneration'], ...ids },
      ...{ d_model: WIDTH, num_mel_bins: bins, vocab_size: VOCABULARY },
      ...{ max_source_positions: POSITIONS, max_target_positions: CONTEXT },
      ...Object.fromEntries(ofHalves),
    },
    'generation_config.json': {
      ...ids,
      is_multilingual: isMultilingual,
      ...(isMultilingual && {
        lang_to_id: Object.fromEntries(
          ['en', 'de', 'fr'].map((code) => [`<|${code}|>`, idOf(code)]),
        ),
        task_to_id: { translate: idOf('translate'), transcribe: idOf('transcribe') },
      }),
      no_timestamps_token_id: idOf('notimestamps'),
      prev_sot_token_id: idOf('startofprev'),
      max_initial_timestamp_index: 5,
      // What is left is printable ASCII.
      suppress_tokens: [...Array(FIRST_TIMESTAMP - 1).keys()].filter(
        (id) => id !== end && (id < 32 || id > 126),
      ),
      begin_suppress_tokens: [...Array(48).keys()].map((index) => 32 + index).concat(end),
    },
    'preprocessor_config.json': { feature_size: bins, chunk_length: 2, sampling_rate: 16_000 },
    'tokenizer.json': { ...tokenizer, added_tokens: added },
    'model.safetensors': safetensors(weightsOf(bins)),
  };
}

/** Tones that change every tenth of a second, over a little noise. */
export function tune(seed: number, seconds = 1.7) {
  const random = seededRandom(seed);
  let [hz, loudness] = [0, 0];
  return Float32Array.from({ length: Math.round(16_000 * seconds) }, (_, at) => {
    if (at % 1600 === 0) [hz, loudness] = [100 * 70 ** random(), 0.5 * random()];
    return loudness * Math.sin((2 * Math.PI * hz * at) / 16_000) + 0.01 * (random() - 0.5);
  });
}

export const tuneFile = (seed: number, seconds?: number) => wavOf(tune(seed, seconds), 16_000);
