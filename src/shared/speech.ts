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
