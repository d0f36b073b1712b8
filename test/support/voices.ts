import { inlineTensor } from '../../src/main/models/nodes.ts';
import { tensorOf } from '../../src/shared/tensor-values.ts';
import { DTYPES } from '../../src/shared/tensor.ts';
import { makeNode, onnx } from './graphs.ts';
import { publishedFile } from './hub-models.ts';

export const PIPER_REPOSITORY = 'rhasspy/piper-voices';
export const PIPER_NAME = 'en_US-ljspeech-medium';
export const PIPER_FILE = `en/en_US/ljspeech/medium/${PIPER_NAME}.onnx`;

/** The path of a real Piper voice, with its .onnx.json beside it. */
export async function piperVoice() {
  await publishedFile(PIPER_REPOSITORY, `${PIPER_FILE}.json`);
  return publishedFile(PIPER_REPOSITORY, PIPER_FILE);
}

/** A graph whose sound is 1 and then all its inputs in thousandths, so that a test can read what it was given. */
export function echo(inputs: Parameters<typeof onnx>[0]) {
  const names = Object.keys(inputs);
  const nodes = names.flatMap((name) => [
    makeNode('Cast', [name], [`${name}_float`], { to: BigInt(DTYPES.float32.onnx) }),
    makeNode('Reshape', [`${name}_float`, 'flat'], [`${name}_flat`]),
  ]);
  return onnx(
    inputs,
    { output: ['float32', ['samples']] },
    [
      ...nodes,
      makeNode('Concat', ['full', ...names.map((name) => `${name}_flat`)], ['all'], { axis: 0n }),
      makeNode('Div', ['all', 'full'], ['output']),
    ],
    [tensorOf('flat', 'int64', [1], [-1]), tensorOf('full', 'float32', [1], [1000])].map(
      inlineTensor,
    ),
  );
}

export const SYMBOLS = [...'_^$ .,?!;:abdefhijklmnopstuvwzæðŋɐɑɔəɚɛɜɡɪɹɾʃʊʌˈˌːθ'];
export const PIPER = echo({
  input: ['int64', [1, 'phonemes']],
  input_lengths: ['int64', [1]],
  scales: ['float32', [3]],
  sid: ['int64', [1]],
});
export const piperConfig = (changes = {}) =>
  JSON.stringify({
    audio: { sample_rate: 16_000 },
    espeak: { voice: 'en-us' },
    inference: { noise_scale: 0.5, length_scale: 1.2, noise_w: 0.8 },
    phoneme_id_map: Object.fromEntries(SYMBOLS.map((symbol, id) => [symbol, [id]])),
    num_speakers: 2,
    speaker_id_map: { ann: 0, bob: 1 },
    ...changes,
  });
