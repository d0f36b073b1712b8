// Turns the packets of a file's sound track into mono samples, at the track's own rate.
import { AudioSampleSink, EncodedPacketSink, type InputAudioTrack } from 'mediabunny';
import { StagecoachError } from '../../../../shared/errors.ts';
import { at } from '../../../../shared/lists.ts';
import type { AacReply, AacRequest } from '../../../programs/gpl/aac.ts';
import { Program } from '../../../programs/program.ts';
import { libav, type Frame } from './libav.ts';

export interface Piece {
  readonly samples: Float32Array;
  readonly rate: number;
}

interface Decoder {
  /** How many packets it skips by itself at the start. Null if it skips just what the encoder put first. */
  readonly skippedPackets: number | null;
  decode(packets: Uint8Array[]): Promise<{ pieces: Piece[]; faults: number }>;
  close(): Promise<void>;
}

/** What the file's header says of the track. */
interface Config {
  readonly sampleRate: number;
  readonly numberOfChannels: number;
  readonly description?: Uint8Array;
}

const LIBAV_DECODERS: Readonly<Record<string, string>> = {
  mp3: 'mp3',
  flac: 'flac',
  vorbis: 'libvorbis',
  opus: 'libopus',
};
const PACKETS_AT_ONCE = 64;
/** Files that play well often have a bad packet or two, as where an MP3 was cut or joined. */
const MOST_FAULTS = 8;
/** FLAC's header is "fLaC" and a block's type and length, and then what its decoder needs. */
const FLAC_PREFIX_BYTES = 8;

export function unreadable(fault: string): StagecoachError {
  const remedy = 'Send a whole WAV, MP3, FLAC, Ogg, M4A or WebM file.';
  return new StagecoachError('media_unreadable', `The file ${fault}.`, remedy);
}

/** The mean of the channels. Each plane holds `stride` of them, interleaved. */
function mixDown(planes: readonly ArrayLike<number>[], stride = 1, fullScale = 1): Float32Array {
  const mono = new Float32Array(at(planes, 0).length / stride);
  const gain = 1 / (fullScale * planes.length * stride);
  for (const plane of planes) {
    for (let index = 0, from = 0; index < mono.length; index++) {
      let total = 0;
      for (const end = from + stride; from < end; from++) total += plane[from] as number;
      mono[index] = (mono[index] as number) + gain * total;
    }
  }
  return mono;
}

function pieceOf(frame: Frame): Piece {
  const data = frame.data as Int16Array | Int32Array | Float32Array | Float32Array[];
  const planes = Array.isArray(data) ? data : [data];
  const first = at(planes, 0);
  const fullScale = first instanceof Float32Array ? 1 : 2 ** (8 * first.BYTES_PER_ELEMENT - 1);
  const stride = Array.isArray(data) ? 1 : frame.channels;
  return { samples: mixDown(planes, stride, fullScale), rate: frame.sample_rate ?? 0 };
}

function libavDecoder(name: string, config: Config): Decoder {
  const codecpar = {
    ...{ codec_type: libav.AVMEDIA_TYPE_AUDIO, codec_id: 0, format: libav.AV_SAMPLE_FMT_NONE },
    sample_rate: config.sampleRate,
    channels: config.numberOfChannels,
    extradata: config.description?.subarray(name === 'flac' ? FLAC_PREFIX_BYTES : 0),
  };
  const [, context, packet, frame] = libav.ff_init_decoder_sync(name, { codecpar });
  return {
    skippedPackets: name === 'libopus' ? null : Number(name === 'libvorbis'),
    decode(packets) {
      let faults = 0;
      const frames = packets.flatMap((data) => {
        try {
          return libav.ff_decode_multi_sync(context, packet, frame, [{ data }]);
        } catch {
          faults += 1;
          return [];
        }
      });
      return Promise.resolve({ pieces: frames.map(pieceOf), faults });
    },
    close: () => libav.ff_free_decoder(context, packet, frame),
  };
}

function aacDecoder({ description = new Uint8Array() }: Config): Decoder {
  const program = new Program<AacRequest, AacReply>({
    ...{ entry: 'programs/gpl/aac.js', heapMib: 256, isOffline: true, sendsBytes: true },
    died: (how) => unreadable(`could not be decoded: the AAC decoder ${how.trim().slice(0, -1)}`),
  });
  return {
    skippedPackets: 1,
    async decode(packets) {
      const { channels, rate, faults } = await program.ask({ config: description, packets });
      return { pieces: channels.length > 0 ? [{ samples: mixDown(channels), rate }] : [], faults };
    },
    close: () => program.close(),
  };
}

async function* uncompressed(track: InputAudioTrack): AsyncGenerator<Piece, void> {
  for await (const sample of new AudioSampleSink(track).samples()) {
    const { numberOfFrames, numberOfChannels, sampleRate: rate } = sample;
    const interleaved = new Float32Array(numberOfFrames * numberOfChannels);
    sample.copyTo(interleaved, { planeIndex: 0, format: 'f32' });
    sample.close();
    const samples = mixDown([interleaved], numberOfChannels);
    if (!samples.every(Number.isFinite)) throw unreadable('is damaged: a sample is not a number');
    yield { samples, rate };
  }
}

async function* decompressed(track: InputAudioTrack, decoder: Decoder): AsyncGenerator<Piece> {
  const sink = new EncodedPacketSink(track);
  let packet = await sink.getFirstPacket();
  // An encoder puts some silence first, to which the file gives times before zero.
  const { skippedPackets } = decoder;
  let leadSeconds =
    packet && skippedPackets !== null ? -packet.timestamp - skippedPackets * packet.duration : 0;
  let allFaults = 0;
  while (packet) {
    const startSeconds = Math.max(Math.floor(packet.timestamp), 0);
    const packets: Uint8Array[] = [];
    for (; packet && packets.length < PACKETS_AT_ONCE; packet = await sink.getNextPacket(packet))
      if (packet.data.length > 0) packets.push(packet.data);
    const { pieces, faults } = await decoder.decode(packets);
    allFaults += faults;
    if (allFaults > MOST_FAULTS) throw unreadable(`is damaged, after ${startSeconds} s of sound`);
    for (const { samples, rate } of pieces) {
      yield { samples: samples.subarray(Math.max(Math.round(leadSeconds * rate), 0)), rate };
      leadSeconds -= samples.length / rate;
    }
  }
}

export async function* piecesOf(track: InputAudioTrack): AsyncGenerator<Piece> {
  const codec = await track.getCodec();
  if (codec && /^(pcm-|[au]law)/.test(codec)) {
    yield* uncompressed(track);
    return;
  }
  const name = codec === 'aac' ? codec : LIBAV_DECODERS[codec ?? ''];
  if (name === undefined) {
    const id = codec ?? String((await track.getInternalCodecId()) ?? 'an unknown codec');
    throw unreadable(
      `holds sound as ${id.slice(0, 40)}, not as PCM, MP3, FLAC, Vorbis, Opus or AAC`,
    );
  }
  const config = (await track.getDecoderConfig()) as Config;
  const decoder = name === 'aac' ? aacDecoder(config) : libavDecoder(name, config);
  try {
    yield* decompressed(track, decoder);
  } finally {
    await decoder.close();
  }
}
