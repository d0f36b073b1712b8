/** Work done for peers, or by peers for this host. */
export interface Work {
  readonly tokens: number;
  readonly runs: number;
  readonly compute_s: number;
}

export interface Balance {
  readonly given: Work;
  readonly used: Work;
}

export interface LendingStatus {
  /** When a pause ends, as an ISO date. */
  readonly paused_until: string | null;
  /** Whether this host can tell when the owner uses the PC. */
  readonly sees_input: boolean;
  readonly keeps_awake: boolean;
  /** How fast lent stages have computed over the last few seconds. */
  readonly tokens_per_s: number;
  /** Since the home was made. */
  readonly given: Work;
  readonly used: Work;
  /** The same, by the peer's id. */
  readonly peers: Readonly<Record<string, Balance>>;
  /** What is stored of peers' models. */
  readonly disk_bytes: number;
}
