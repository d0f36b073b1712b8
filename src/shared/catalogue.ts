// The published models that Stagecoach suggests, with what the planner says of each.

export interface CatalogueEntry {
  /** What to give to `add`. */
  readonly source: string;
  /** What `add` calls it. */
  readonly name: string;
  readonly title: string;
  readonly maker: string;
  readonly licence: string;
  readonly parameters: number;
  readonly takes_pictures: boolean;
  readonly download_bytes: number;
  readonly stored_bytes: number;
  /** On one worker, with the context that is set. */
  readonly memory_bytes: number;
  /** `network` counts on the peers that lend now. */
  readonly fits: 'this_pc' | 'network' | 'nowhere';
  /** Whether the home's disk has room for the download and the model together. */
  readonly fits_disk: boolean;
  /** For a short chat, on the route that it would get. Null if it fits nowhere. */
  readonly tokens_per_s: number | null;
  /** Whether that rests on a measurement of this PC, and not on a guess. */
  readonly speed_measured: boolean;
  /** Whether it has been run with its real weights. If not, only its family has, with random ones. */
  readonly has_been_run: boolean;
  /** The best model that suits this PC. Exactly one entry is. */
  readonly starter: boolean;
  /** The name under which it has been added. */
  readonly added: string | null;
}

/** An estimate, without digits that it doesn't have. */
export function formatSpeed(tokensPerS: number): string {
  const rounded = tokensPerS.toPrecision(tokensPerS < 10 ? 1 : 2);
  return `${Number(rounded)} token${rounded === '1' ? '' : 's'}/s`;
}

export function describeSpeeds(entries: readonly CatalogueEntry[]): string {
  return entries.some((entry) => entry.speed_measured)
    ? 'The speeds are estimates from what was measured on this PC.'
    : 'The speeds are cautious guesses until a model has answered on this PC.';
}
