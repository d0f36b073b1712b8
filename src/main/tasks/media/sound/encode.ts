// Writes mono samples as a sound file.
import * as bunny from 'mediabunny';
import type { SpeechFormat } from '../../../../shared/speech.ts';
import { bytesOf } from '../../../../shared/tensor.ts';
import { libav, MONO, Resampler, type Frame } from './libav.ts';

/** OpenAI's rate, which raw samples can't state, and which every lossy codec takes. */
const USUAL_RATE = 24_000;
const BITS_PER_S = 64_000;

interface Format {
  readonly container?: () => bunny.OutputFormat;
  readonly codec: bunny.AudioCodec;
  /** It keeps the samples' own rate, and its header states its length, so it is written whole. */
  readonly isLossless?: boolean;
}

const FORMATS: Record<SpeechFormat, Format> = {
  mp3: { container: () => new bunny.Mp3OutputFormat({ xingHeader: false }), codec: 'mp3' },
  opus: { container: () => new bunny.OggOutputFormat({ maximumPageDuration: 1 }), codec: 'opus' },
  aac: { container: () => new bunny.AdtsOutputFormat(), codec: 'aac' },
  flac: { container: () => new bunny.FlacOutputFormat(), codec: 'flac', isLossless: true },
  wav: { container: () => new bunny.WavOutputFormat(), codec: 'pcm-s16', isLossless: true },
  pcm: { codec: 'pcm-s16' },
};

const LIBAV_ENCODERS: Readonly<Record<string, [name: string, format: number]>> = {
  mp3: ['libmp3lame', libav.AV_SAMPLE_FMT_FLTP],
  opus: ['libopus', libav.AV_SAMPLE_FMT_FLT],
  flac: ['flac', libav.AV_SAMPLE_FMT_S16],
};
/** "fLaC", and the type and length of the one block that FFmpeg describes a stream with. */
const FLAC_PREFIX = Buffer.from('fLaC\x80\0\0\x22', 'latin1');

/** Mediabunny writes containers, and has no such codecs of its own. */
class LibavEncoder extends bunny.CustomAudioEncoder {
  private handles!: [context: number, frame: number, packet: number];
  private framer!: Resampler;
  private description: Uint8Array | undefined;
  private seconds = 0;

  static override supports(codec: bunny.AudioCodec): boolean {
    return codec in LIBAV_ENCODERS;
  }

  init(): void {
    const [name = '', format] = LIBAV_ENCODERS[this.codec] ?? [];
    const { sampleRate: rate } = this.config as { sampleRate: number };
    const ctx = {
      bit_rate: BITS_PER_S,
      sample_fmt: format,
      sample_rate: rate,
      channel_layout: MONO,
    };
    const [, context, frame, packet, frameSize] = libav.ff_init_encoder_sync(name, {
      ctx,
      time_base: [1, rate],
    });
    this.handles = [context, frame, packet];
    this.framer = new Resampler(rate, { rate, format, frameSize });
    const header = libav.copyout_u8_sync(
      libav.AVCodecContext_extradata_sync(context),
      libav.AVCodecContext_extradata_size_sync(context),
    );
    this.description = name === 'flac' ? Buffer.concat([FLAC_PREFIX, header]) : header;
  }

  encode(sample: bunny.AudioSample): void {
    const samples = new Float32Array(sample.numberOfFrames);
    sample.copyTo(samples, { planeIndex: 0, format: 'f32' });
    this.emit(this.framer.add(samples), false);
  }

  flush(): void {
    this.emit(this.framer.finish(), true);
  }

  close(): void {
    this.framer.close();
    libav.ff_free_encoder_sync(...this.handles);
  }

  private emit(frames: Frame[], fin: boolean): void {
    const { codec, description } = this;
    const { sourceRate: sampleRate } = this.framer;
    const decoderConfig = { codec, sampleRate, numberOfChannels: 1, description };
    for (const { data, duration = 0 } of libav.ff_encode_multi_sync(...this.handles, frames, {
      fin,
    })) {
      if (data.length === 0) continue;
      const seconds = duration / sampleRate;
      this.onPacket(new bunny.EncodedPacket(data, 'key', this.seconds, seconds), { decoderConfig });
      this.seconds += seconds;
    }
  }
}
bunny.registerEncoder(LibavEncoder);

export class Encoder {
  readonly rate: number;
  private readonly resampler: Resampler;
  private readonly file: { output: bunny.Output; source: bunny.AudioSampleSource } | undefined;
  private readonly written: Uint8Array[] = [];
  private count = 0;

  private constructor({ container, codec, isLossless }: Format, sourceRate: number) {
    this.rate = isLossless ? sourceRate : USUAL_RATE;
    this.resampler = new Resampler(sourceRate, {
      rate: this.rate,
      format: libav.AV_SAMPLE_FMT_S16,
    });
    if (!container) return;
    const write = (bytes: Uint8Array): void => void this.written.push(bytes.slice());
    const target = isLossless
      ? new bunny.BufferTarget()
      : new bunny.AppendOnlyStreamTarget(new WritableStream({ write }));
    const output = new bunny.Output({ format: container(), target });
    const source = new bunny.AudioSampleSource({
      codec,
      quality: new bunny.Quality({ bitrate: BITS_PER_S }),
    });
    output.addAudioTrack(source);
    this.file = { output, source };
  }

  static async open(format: SpeechFormat, sourceRate: number): Promise<Encoder> {
    if (format === 'aac') (await import('@mediabunny/aac-encoder')).registerAacEncoder();
    const encoder = new Encoder(FORMATS[format], sourceRate);
    await encoder.file?.output.start();
    return encoder;
  }

  async add(samples: Float32Array): Promise<Uint8Array> {
    await this.write(this.resampler.add(samples));
    return Buffer.concat(this.written.splice(0));
  }

  async finish(): Promise<Uint8Array> {
    await this.write(this.resampler.finish());
    this.resampler.close();
    await this.file?.output.finalize();
    const target = this.file?.output.target;
    const whole = target instanceof bunny.BufferTarget ? target.buffer : null;
    return whole ? new Uint8Array(whole) : Buffer.concat(this.written);
  }

  private async write(frames: readonly Frame[]): Promise<void> {
    const { file, rate: sampleRate } = this;
    for (const frame of frames) {
      const data = frame.data as Int16Array;
      const timestamp = this.count / sampleRate;
      this.count += data.length;
      if (!file) this.written.push(bytesOf(data));
      else {
        const sample = new bunny.AudioSample({
          data,
          format: 's16',
          numberOfChannels: 1,
          sampleRate,
          timestamp,
        });
        await file.source.add(sample);
        sample.close();
      }
    }
  }
}
