// FFmpeg's codecs and resampler, as WebAssembly. This build has only what is under the LGPL.
import libraries from '@libav.js/variant-obsolete';

export type Frame = libraries.Frame;

export const libav = await libraries.LibAV({ noworker: true });
libav.av_log_set_level_sync(libav.AV_LOG_QUIET);

/** FFmpeg's mask for one channel in the centre. */
export const MONO = 4;

export interface Conversion {
  readonly rate: number;
  /** One of FFmpeg's sample formats; float32 by default. */
  readonly format?: number;
  /** How many samples each frame but the last must have, for an encoder. */
  readonly frameSize?: number;
}

/** Brings mono sound to another rate, piece by piece, through a low-pass filter. */
export class Resampler {
  private readonly graph: [number, number, number];
  private readonly frame = libav.av_frame_alloc_sync();
  private position = 0;

  constructor(
    readonly sourceRate: number,
    { rate, format = libav.AV_SAMPLE_FMT_FLT, frameSize }: Conversion,
  ) {
    this.graph = libav.ff_init_filter_graph_sync(
      'aresample',
      { sample_rate: sourceRate, sample_fmt: libav.AV_SAMPLE_FMT_FLT, channel_layout: MONO },
      { sample_rate: rate, sample_fmt: format, channel_layout: MONO, frame_size: frameSize },
    );
  }

  add(samples: Float32Array): Frame[] {
    if (samples.length === 0) return [];
    const [pts, ptshi] = libav.f64toi64(this.position);
    this.position += samples.length;
    const sound = { data: samples, format: libav.AV_SAMPLE_FMT_FLT, channel_layout: MONO };
    return this.filter([{ ...sound, sample_rate: this.sourceRate, pts, ptshi }], false);
  }

  /** Gives what the filter still holds. Nothing can be added after that. */
  finish(): Frame[] {
    return this.filter([], true);
  }

  close(): void {
    libav.avfilter_graph_free_js_sync(this.graph[0]);
    libav.av_frame_free_js_sync(this.frame);
  }

  private filter(frames: Frame[], fin: boolean): Frame[] {
    const [, source, sink] = this.graph;
    return libav.ff_filter_multi_sync(source, sink, this.frame, frames, { fin });
  }
}
