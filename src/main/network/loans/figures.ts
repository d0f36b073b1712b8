import { z } from 'zod';
import { deviceSchema } from '../../../shared/protocol/providers.ts';
import { peerText, printableText } from '../peer-words.ts';

const MAX_LIST = 256;
const words = z.string().transform(printableText);
const count = z.int().nonnegative();
const amount = z.number().nonnegative();
const fraction = z.number().min(0).max(1).nullable();

/** What a lender says of its stage. Fields with a default may be missing from an older one's. */
export const figuresSchema = z.object({
  device: deviceSchema,
  device_name: peerText.default(''),
  provider: peerText,
  pid: count,
  fraction_on_target: fraction,
  weight_fraction_on_target: fraction.default(null),
  node_counts: z.record(peerText, z.number()),
  fallback_ops: z.record(peerText, count).default({}),
  verified: z.enum(['cpu', 'example', 'unverified']).nullable().catch(null),
  rewrites: z.array(peerText).max(MAX_LIST).readonly().default([]),
  rss_bytes: amount,
  peak_rss_bytes: amount,
  device_memory_bytes: amount.nullable().default(null),
  runs: count,
  total_run_s: amount.default(0),
  active_sequences: count,
  refusals: z
    .array(
      z.object({
        code: peerText,
        message: words,
        remedy: words,
        device: deviceSchema,
        device_name: peerText.optional(),
      }),
    )
    .max(MAX_LIST)
    .readonly(),
});
