import { MIB } from '../../../shared/sizes.ts';

/** Of one media program. A progressive JPEG of the most pixels takes 6 bytes for each to decode. */
export const MEMORY_MIB = 2048;
export const OPERATION_TIMEOUT_MS = 60_000;

export const MAX_PICTURE_BYTES = 64 * MIB;
/** Above the 108 megapixels of most phones' largest photos. */
export const MAX_PICTURE_PIXELS = 128_000_000;
/** JPEG's own limit. */
export const MAX_PICTURE_SIDE = 65_535;
/** Of a picture as a model takes it. */
export const MAX_PREPARED_PIXELS = 4096 * 4096;

/** The reader of an MP3 or a FLAC keeps a small note of each packet, about 10 MiB an hour. */
export const MAX_SOUND_HOURS = 24;
export const MAX_SOUND_CHANNELS = 64;
export const MIN_SAMPLE_RATE = 1000;
export const MAX_SAMPLE_RATE = 768_000;
