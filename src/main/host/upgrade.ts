import type { Host } from '../host.ts';

/**
 * Brings a home of format 1 up to date. Its files are read as they are. The format's number rises
 * last, so that a kill repeats the step, and then keeps out a release that would drop newer fields.
 */
export function upgradeHome({ home, store }: Host): void {
  if (home.isUpToDate()) return;
  // Format 1 doesn't record where a model came from, so all that are shared are named.
  const shared = store.sharedEntries().map(({ name }) => `"${name}"`);
  if (shared.length > 0) {
    home.notices.add(
      'Models from your disk or from a gated repository now start private. Those that you added earlier ' +
        `keep their sharing, so members of your network can still fetch these: ${shared.join(', ')}. ` +
        'Make one private on its page, or with "stagecoach share MODEL --private".',
    );
  }
  home.markUpToDate();
}
