export interface Trial {
  readonly prompt: readonly number[];
  readonly newTokens: number;
}

export interface Timing {
  readonly firstTokenMs: number;
  /** From the first token to the last. */
  readonly decodeMs: number;
  readonly tokens: readonly number[];
}

/** One side of the comparison, with its model loaded. It generates greedily. */
export interface Engine {
  generate(trial: Trial): Promise<Timing>;
  /** Of the process that runs the model. */
  peakBytes(): Promise<number>;
  close(): Promise<void>;
}
