import { describeBatch, MOST_ITEMS_PER_PAGE } from '../../shared/batches.ts';
import type { Command } from '../../shared/bridge.ts';
import { settlesWithin } from '../../shared/waiting.ts';
import type { Handlers } from './services.ts';

const PROGRESS_INTERVAL_MS = 400;

export const BATCH_HANDLERS: Handlers<Extract<Command, `batch${string}`>> = {
  batches: ({ host }) => host.batches.summaries(),
  batch_start: async ({ host, signal }, request) =>
    (await host.batches.start(request, signal)).summary(),
  async batch_wait({ host, signal, onProgress }, { id }) {
    const batch = host.batches.get(id);
    while (batch.isRunning) {
      signal.throwIfAborted();
      const summary = batch.summary();
      const loading = summary.shares.length === 0 && batch.loading;
      onProgress(loading || { text: describeBatch(summary) });
      await settlesWithin(batch.ended, PROGRESS_INTERVAL_MS);
    }
    return batch.summary();
  },
  async batch_cancel({ host }, { id }) {
    const batch = host.batches.get(id);
    await batch.stop(true);
    return batch.summary();
  },
  batch_resume({ host }, { id }) {
    const batch = host.batches.get(id);
    host.batches.resume(batch);
    return batch.summary();
  },
  batch_delete: ({ host }, { id }) => host.batches.delete(host.batches.get(id)),
  batch_items: ({ host }, { id, offset = 0, limit = MOST_ITEMS_PER_PAGE, failed_only = false }) =>
    host.batches.get(id).page(offset, limit, failed_only),
};
