/** The formats in which speech can be had, by OpenAI's names, with their media types. */
export const SPEECH_TYPES = {
  mp3: 'audio/mpeg',
  opus: 'audio/ogg',
  aac: 'audio/aac',
  flac: 'audio/flac',
  wav: 'audio/wav',
  pcm: 'audio/pcm',
} as const;
export type SpeechFormat = keyof typeof SPEECH_TYPES;
export const SPEECH_FORMATS = Object.keys(SPEECH_TYPES) as SpeechFormat[];

/** The format that a file's extension, such as ".mp3", asks for. */
export function speechFormatOf(extension: string): SpeechFormat | undefined {
  const name = extension.slice(1).toLowerCase().replace('ogg', 'opus');
  return SPEECH_FORMATS.find((format) => format === name);
}
