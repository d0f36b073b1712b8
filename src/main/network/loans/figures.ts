import { z } from 'zod';
import { deviceSchema } from '../../../shared/protocol/providers.ts';
import type { StageFigures } from '../../../shared/status.ts';
import { fromPeer, peerCodeSchema, peerText } from '../peer-errors.ts';

const MAX_LIST = 256;
const count = z.int().nonnegative();
const amount = z.number().nonnegative();
const fraction = z.number().min(0).max(1).nullable();

/** What a lender says of its stage. */
export const figuresSchema = z.object({
  device: deviceSchema,
  device_name: peerText,
  provider: peerText,
  pid: count,
  fraction_on_target: fraction,
  weight_fraction_on_target: fraction,
  node_counts: z.record(peerText, z.number()),
  fallback_ops: z.record(peerText, count),
  verified: z.enum(['cpu', 'example', 'unverified']).nullable().catch(null),
  rewrites: z.array(peerText).max(MAX_LIST).readonly(),
  rss_bytes: amount,
  peak_rss_bytes: amount,
  device_memory_bytes: amount.nullable(),
  runs: count,
  total_run_s: amount,
  active_sequences: count,
  refusals: z
    .array(
      z
        .object({ code: peerCodeSchema, device: deviceSchema, device_name: peerText.optional() })
        .transform((refusal) => ({ ...refusal, ...fromPeer(refusal).toBody() })),
    )
    .max(MAX_LIST)
    .readonly(),
});

/** Of a device's refusal, as of any error, a peer gets the code and not the text. */
export function toldFigures(figures: StageFigures): z.input<typeof figuresSchema> {
  const refusals = figures.refusals.map(({ code, device, device_name: name }) => ({
    code: peerCodeSchema.parse(code),
    device,
    device_name: name,
  }));
  return { ...figures, refusals };
}
