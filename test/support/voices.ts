import { publishedFile } from './hub-models.ts';

export const PIPER_REPOSITORY = 'rhasspy/piper-voices';
export const PIPER_NAME = 'en_US-ljspeech-medium';
export const PIPER_FILE = `en/en_US/ljspeech/medium/${PIPER_NAME}.onnx`;

/** The path of a real Piper voice, with its .onnx.json beside it. */
export async function piperVoice() {
  await publishedFile(PIPER_REPOSITORY, `${PIPER_FILE}.json`);
  return publishedFile(PIPER_REPOSITORY, PIPER_FILE);
}
