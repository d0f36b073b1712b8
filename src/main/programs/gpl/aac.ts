// The AAC program: packets in, samples out. It is a program of its own because its decoder, FAAD2, is
// under the GPL (see docs/packaging.md). One process decodes one stream.
import { decoder } from '@audio/decode-aac';
import { answerRequests } from '../program.ts';

export interface AacRequest {
  /** The stream's AudioSpecificConfig. Empty if each packet has an ADTS header. */
  readonly config: Uint8Array;
  readonly packets: Uint8Array[];
}

export interface AacReply {
  readonly channels: Float32Array[];
  readonly rate: number;
  /** How many packets could not be decoded. */
  readonly faults: number;
}

let opening: ReturnType<typeof decoder> | undefined;

answerRequests(async ({ config, packets }: AacRequest): Promise<AacReply> => {
  const isRaw = config.length > 0;
  const stream = await (opening ??= decoder(isRaw ? { asc: config } : undefined));
  const decoded = stream.decode(isRaw ? packets : Buffer.concat(packets));
  // It counts its errors unless all packets fail.
  const faults = 'errors' in decoded ? Number(decoded.errors) : packets.length;
  return { channels: decoded.channelData, rate: decoded.sampleRate, faults };
});
