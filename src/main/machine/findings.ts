import { z } from 'zod';
import type { Refusal } from '../../shared/devices.ts';
import { errorBodySchema, type ErrorBody } from '../../shared/errors.ts';
import { deviceSchema } from '../../shared/protocol/providers.ts';
import type { Home } from '../home/home.ts';

const FILE = 'findings.json';

/** Bounds the file: peers can have any range of any model loaded here, and each adds a finding. */
const MAX_CHARACTERS = 2 ** 20;

/** Of a decoder's stage, each for one token. */
const decoderTimesSchema = z.object({
  /** The length of the prompt that was timed. */
  prompt_tokens: z.int(),
  prefill_ms: z.number(),
  decode_ms: z.number(),
  /** This worker's share of moving its state to or from another. Null if the device can't. */
  hand_over_ms: z.number().nullable(),
});
export type DecoderTimes = z.infer<typeof decoderTimesSchema>;

const findingSchema = z.object({
  stage: z.string(),
  /** The versions, driver, sizes and thresholds. A finding counts only while these stay the same. */
  conditions: z.string(),
  /** What devices are ranked by: the time of the gate's test run, or of a decoder's single token. */
  run_ms: z.number().optional(),
  times: decoderTimesSchema.optional(),
  refusal: errorBodySchema
    .extend({ device: deviceSchema, device_name: z.string().optional() })
    .optional(),
  /** Whether the device would refuse the stage again, so that it needn't be tried. */
  is_final: z.boolean().optional(),
  /** Whether the device has failed on the stage's faster graphs, and passed with the plain ones. */
  takes_plain_form: z.boolean().optional(),
  /** The inputs' shapes for which the device has compiled it and passed the gate, the latest first. */
  passed_with: z.array(z.string()).optional(),
  load_peak_bytes: z.number().optional(),
  peak_bytes: z.number().optional(),
  /** Of a graph on the CPU: its blocks, and its worker's peak after its first run. */
  graph_run: z.object({ start: z.int(), end: z.int(), peak_bytes: z.int().positive() }).optional(),
});
export type Finding = z.infer<typeof findingSchema>;

const findingsSchema = z.record(z.string(), z.record(z.string(), findingSchema));

/** Whether a refusal says only that a worker was slow. It may be quicker another time, or get longer. */
export function isForSlowness({ code, message }: ErrorBody): boolean {
  if (code === 'run_too_long') return true;
  const wasLate = /No (reply to "\w+"|hello) came within|It did not respond for/.test(message);
  return wasLate && code !== 'device_lost';
}

/** One stage of one model on one device. */
export interface Subject extends Pick<Finding, 'stage' | 'conditions'> {
  readonly modelId: string;
  readonly deviceId: string;
}

/** What this PC has learnt of its stages: which devices refused them, their speed, and their peaks. */
export class Findings {
  private byModel: z.infer<typeof findingsSchema>;

  constructor(private readonly home: Home) {
    this.byModel = home.readCache(FILE, findingsSchema) ?? {};
    // The first release kept such refusals, and then never tried the device again.
    for (const finding of Object.values(this.byModel).flatMap((ofModel) => Object.values(ofModel)))
      if (finding.refusal && isForSlowness(finding.refusal))
        Object.assign(finding, { refusal: undefined, is_final: undefined });
  }

  get({ modelId, stage, deviceId, conditions }: Subject): Finding | undefined {
    const finding = this.byModel[modelId]?.[`${deviceId} ${stage}`];
    return finding?.conditions === conditions ? finding : undefined;
  }

  note(subject: Subject, news: Partial<Finding>): void {
    const { modelId, stage, deviceId, conditions } = subject;
    const finding = { ...this.get(subject), ...news, stage, conditions };
    const ofModel = { ...this.byModel[modelId], [`${deviceId} ${stage}`]: finding };
    const others = Object.entries(this.byModel).filter(([id]) => id !== modelId);
    const models = [...others, [modelId, ofModel] as const];
    // The model that was noted longest ago goes first.
    while (JSON.stringify(models).length > MAX_CHARACTERS) models.shift();
    this.save(Object.fromEntries(models));
  }

  refusalsOf(modelId: string): (Refusal & { stage: string })[] {
    return Object.values(this.byModel[modelId] ?? {}).flatMap(({ stage, refusal }) =>
      refusal ? { ...refusal, stage } : [],
    );
  }

  graphRunsOf(modelId: string): NonNullable<Finding['graph_run']>[] {
    return Object.values(this.byModel[modelId] ?? {}).flatMap(({ graph_run: run }) => run ?? []);
  }

  keepOnly(isKept: (modelId: string) => boolean): void {
    const entries = Object.entries(this.byModel);
    const kept = entries.filter(([id]) => isKept(id));
    if (kept.length < entries.length) this.save(Object.fromEntries(kept));
  }

  private save(byModel: z.infer<typeof findingsSchema>): void {
    this.byModel = byModel;
    this.home.writeCache(FILE, byModel);
  }
}
