import { z } from 'zod';
import type { ErrorBody } from './errors.ts';

/** What the owner is told before the first batch that peers help with. */
export const PEERS_SEE_INPUTS =
  'Batches are shared with the PCs that lend to your network, and those PCs see the inputs that they work on.';

/** The id is also the name of the batch's folder. */
export const batchIdSchema = z.string().regex(/^batch_[0-9a-f]{24}$/);

/** The most results that one `batch_items` gives. */
export const MOST_ITEMS_PER_PAGE = 1000;

/** How much of a batch one device has done. */
export interface BatchShare {
  /** The peer's name; null for this host. */
  readonly peer: string | null;
  readonly device: string;
  /** Since the batch was last started. */
  readonly done: number;
  readonly per_s: number;
}

export interface BatchSummary {
  readonly id: string;
  readonly model: string;
  /** Hugging Face's name of the task. For a batch of the API, the route of its requests. */
  readonly task: string;
  /** The name of its folder or file. */
  readonly title: string;
  readonly created_at: string;
  /** A batch that is `stopped` or `failed` can be resumed. Only a failed one has an `error`. */
  readonly state: 'running' | 'stopped' | 'failed' | 'done';
  /** Null while the items are being counted. */
  readonly total: number | null;
  /** The items that have a result or an error. `failed` counts the latter. */
  readonly done: number;
  readonly failed: number;
  readonly seconds_left: number | null;
  readonly shares: readonly BatchShare[];
  /** What the owner should know, such as that some texts were cut. */
  readonly notes: readonly string[];
  /** Whether peers may help. */
  readonly shared: boolean;
  /** The file that has its results. */
  readonly output: string;
  readonly error: ErrorBody | null;
}

function describeSeconds(seconds: number): string {
  if (seconds < 90) return `${seconds} s`;
  const minutes = Math.round(seconds / 60);
  return minutes < 90 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

/** As in "120 of 500 done, 2 failed, 40 s left (cpu here: 70, npu on Desk: 50)". */
export function describeBatch(batch: BatchSummary): string {
  const { total, done, failed, seconds_left: left, shares } = batch;
  if (total === null) return 'Counting the items';
  const counts = [
    `${done} of ${total} done`,
    ...(failed > 0 ? [`${failed} failed`] : []),
    ...(left === null ? [] : [`${describeSeconds(left)} left`]),
  ];
  const who = shares.map(
    (one) => `${one.device} ${one.peer === null ? 'here' : `on ${one.peer}`}: ${one.done}`,
  );
  return `${counts.join(', ')}${who.length > 1 ? ` (${who.join(', ')})` : ''}`;
}

/** One line of a batch's output. `input` is a file's path, or a line's text or value. */
export type BatchItem =
  | { readonly input: unknown; readonly result: unknown }
  | { readonly input: unknown; readonly error: ErrorBody };

const one = z.object({ id: batchIdSchema });

/** A batch belongs to the host, and goes on whoever watches. The status lists all batches. */
export const BATCH_COMMANDS = {
  batches: z.object({}),
  /**
   * Returns once the batch runs. If it would be the first that is shared and `share` is left out,
   * this fails with `consent_needed` and keeps the uploads: tell the owner, and call again with `share`.
   */
  batch_start: z.object({
    model: z.string().min(1),
    /** Absolute paths of folders, files, `.txt` and `.jsonl` lists, or `upload:ID[/NAME]`. */
    inputs: z.array(z.string().min(1)).min(1),
    /** An absolute path. Without it, the results stay in the home folder. */
    output: z.string().min(1).optional(),
    /** For a model with several tasks. */
    task: z.string().optional(),
    parameters: z.record(z.string(), z.unknown()).optional(),
    /** False keeps the batch on this PC. */
    share: z.boolean().optional(),
  }),
  /** Emits progress until the batch has ended or stopped. */
  batch_wait: one,
  batch_cancel: one,
  /** Goes on where it stopped. */
  batch_resume: one,
  /** Forgets a batch. An output that the owner named stays. */
  batch_delete: one,
  /** Results in the inputs' order. A page may be cut short for its size, so `next` says where to go on. */
  batch_items: one.extend({
    offset: z.int().nonnegative().optional(),
    limit: z.int().min(1).max(MOST_ITEMS_PER_PAGE).optional(),
    /** Only the items that failed. `offset` then counts only those. */
    failed_only: z.boolean().optional(),
  }),
};

export interface BatchResults {
  /** The newest first. */
  batches: readonly BatchSummary[];
  batch_start: BatchSummary;
  batch_wait: BatchSummary;
  batch_cancel: BatchSummary;
  batch_resume: BatchSummary;
  batch_delete: null;
  /** `next` is null when there are no further results yet. */
  batch_items: { items: readonly BatchItem[]; next: number | null };
}
