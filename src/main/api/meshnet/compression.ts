import { KIB } from '../../../shared/sizes.ts';
import { packZstd } from './zstd.ts';

/** The share of its bytes that a reply must lose, or its reader unpacks it for nothing. */
const MIN_SAVING = 0.05;

/**
 * The smallest reply that is worth compressing. Hidden states lose about a tenth of their bytes,
 * which a LAN carries in less time than zstd needs; and one token's state waits for the round trip,
 * not for bandwidth. So it pays for a prefill on any route that is slower, such as a relay.
 */
function minBytes(route: string, isDecode: boolean): number {
  if (['lan', 'local', 'loopback'].includes(route.toLowerCase())) return Infinity;
  return isDecode ? 128 * KIB : 16 * KIB;
}

/** The reply as zstd, or undefined where that does not pay. */
export async function packIfItPays(
  bytes: Uint8Array,
  route: string,
  isDecode: boolean,
): Promise<Uint8Array | undefined> {
  if (bytes.length < minBytes(route, isDecode)) return undefined;
  const packed = await packZstd(bytes);
  return packed.length <= bytes.length * (1 - MIN_SAVING) ? packed : undefined;
}
