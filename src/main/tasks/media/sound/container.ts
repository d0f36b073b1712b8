// Opens a sound file, and finds out whether it is whole.
import fs from 'node:fs';
import * as bunny from 'mediabunny';
import { messageOf, StagecoachError } from '../../../../shared/errors.ts';
import { sum } from '../../../../shared/lists.ts';
import { KIB } from '../../../../shared/sizes.ts';
import type { MediaFile } from '../../../../shared/tasks.ts';
import { unreadable } from './codecs.ts';

bunny.Logging.level = bunny.LogLevel.Silent;

/** Playlists are left out, since they name other files. */
const { WAVE, MP3, FLAC, OGG, MP4, QTFF, WEBM, MATROSKA, ADTS } = bunny;
const FORMATS = [WAVE, FLAC, OGG, MP4, QTFF, WEBM, MATROSKA, MP3, ADTS];

const WAV_HEADER_BYTES = 44;
/** A program that writes a WAV to a pipe can't know its size, and states one of at least this. */
const UNKNOWN_WAV_BYTES = 0x7fff0000;
/** Some programs count the header twice. */
const WAV_SLACK_BYTES = 64;
const OGG_HEADER_BYTES = 27;
const MOST_OGG_PAGE_BYTES = 64 * KIB;
/** A header's length and the packets' differ by an encoder's padding, and by rounding. */
const SLACK_SECONDS = 0.25;

interface Bytes {
  readonly size: number;
  readonly read: (start: number, end: number) => Buffer;
  readonly close: () => void;
}

function bytesOf(file: MediaFile): Bytes {
  if (file instanceof Uint8Array) {
    const read = (start: number, end: number): Buffer => Buffer.from(file.subarray(start, end));
    return { size: file.length, read, close: () => undefined };
  }
  const stats = fs.statSync(file.path);
  if (!stats.isFile())
    throw new StagecoachError('file_unreadable', `"${file.path}" is not a file.`, 'Name a sound.');
  const descriptor = fs.openSync(file.path, 'r');
  const read = (start: number, end: number): Buffer => {
    const buffer = Buffer.allocUnsafeSlow(end - start);
    return buffer.subarray(0, fs.readSync(descriptor, buffer, 0, buffer.length, start));
  };
  return { size: stats.size, read, close: () => fs.closeSync(descriptor) };
}

export class Container {
  readonly size: number;
  private readonly bytes: Bytes;
  private readonly input: bunny.Input;
  /** What a WAV's header says of the file's size. */
  private readonly wavBytes: number | undefined;

  constructor(file: MediaFile) {
    this.bytes = bytesOf(file);
    this.size = this.bytes.size;
    const head = this.bytes.read(0, 8);
    const isWav = head.length === 8 && head.toString('latin1', 0, 4) === 'RIFF';
    this.wavBytes = isWav ? 8 + head.readUInt32LE(4) : undefined;
    const read = (start: number, end: number): Buffer => {
      const bytes = this.bytes.read(start, end);
      // A recorder that was interrupted leaves the header of an empty file. Zero means "to the end".
      const isUnfinished = (this.wavBytes ?? Infinity) <= WAV_HEADER_BYTES;
      return isUnfinished && start === 0 && bytes.length >= 8 ? bytes.fill(0, 4, 8) : bytes;
    };
    const getSize = (): number => this.size;
    const source = new bunny.CustomSource({ getSize, read, prefetchProfile: 'fileSystem' });
    this.input = new bunny.Input({ source, formats: FORMATS });
  }

  async track(): Promise<bunny.InputAudioTrack> {
    if (this.size === 0) throw unreadable('is empty');
    if (!(await this.input.canRead()))
      throw unreadable('is not a WAV, MP3, FLAC, Ogg, M4A or WebM recording');
    const format = await this.input.getFormat();
    const { wavBytes = 0, size } = this;
    if (wavBytes < UNKNOWN_WAV_BYTES && wavBytes > size + WAV_SLACK_BYTES)
      throw unreadable(`is cut short: it has ${size} of its ${wavBytes} bytes`);
    if (format === OGG && this.endsWithinPage()) throw unreadable('is cut short');
    const track = await this.input.getPrimaryAudioTrack().catch((error: unknown) => {
      const lacksIndex = messageOf(error).startsWith('No "moov" box');
      throw lacksIndex ? unreadable('is cut short: the index at its end is missing') : error;
    });
    if (!track) throw unreadable('has no sound track');
    return track;
  }

  /** The length that the header states, if it states one. */
  async statedSeconds(track: bunny.InputAudioTrack): Promise<number | undefined> {
    // An MP3 has such a header where it tells of its encoder's delay. Otherwise the length is a guess.
    const format = await this.input.getFormat();
    if (format === ADTS || (format === MP3 && (await track.getFirstTimestamp()) >= 0))
      return undefined;
    return (await this.input.getDurationFromMetadata()) ?? undefined;
  }

  /** The true length, for which it may read the whole file. Throws if that is less than is stated. */
  async measureSeconds(track: bunny.InputAudioTrack): Promise<number> {
    const stated = (await this.statedSeconds(track)) ?? 0;
    // An M4A whose index comes first lists packets that are not there.
    const last = new bunny.EncodedPacketSink(track).getPacket(Infinity);
    if (stated > 0 && !(await last.catch(() => null))) throw unreadable('is cut short');
    const seconds = await this.input.computeDuration();
    if (seconds < stated - SLACK_SECONDS) {
      const lengths = `${seconds.toFixed(1)} of its ${stated.toFixed(1)} s`;
      throw unreadable(`is cut short or damaged: it holds ${lengths}`);
    }
    return seconds;
  }

  close(): void {
    this.input.dispose();
    this.bytes.close();
  }

  private endsWithinPage(): boolean {
    const tail = this.bytes.read(Math.max(this.size - MOST_OGG_PAGE_BYTES, 0), this.size);
    const page = tail.subarray(Math.max(tail.lastIndexOf('OggS\0'), 0));
    const tableEnd = OGG_HEADER_BYTES + (page[OGG_HEADER_BYTES - 1] ?? 0);
    return page.length < tableEnd + sum(page.subarray(OGG_HEADER_BYTES, tableEnd));
  }
}
