// Qualcomm's NPU picks low clocks unless a session asks for more. Its recipes set `htp_performance_mode`
// to `burst`, but that holds the highest voltage for as long as a model is loaded, even an unused one.
import type { SessionSettings } from './open-session.ts';
import type { Session } from './session.ts';

const OPTION = 'ep.dynamic.qnn_htp_performance_mode';
/** It asks for no voltage at all. The plugin can't go back to `default`: it throws on that. */
const RESTING = 'extreme_power_saver';
/** Longer than the pause between two tokens, also on a route through peers. */
const REST_AFTER_MS = 2_000;

/** Keeps Qualcomm's NPU at its highest clocks while a stage works, and lets it rest soon after. */
export class BurstMode {
  private isOn = false;
  private timer: NodeJS.Timeout | undefined;

  /** Of graphs that share a context, only one reaches the NPU's clocks, so all of them are asked. */
  private constructor(private readonly sessions: readonly Session[]) {}

  /** Undefined for any other device, and if the owner has chosen a mode. */
  static of(
    { device: { info }, request }: SessionSettings,
    sessions: readonly Session[],
  ): BurstMode | undefined {
    const applies = info.ep === 'qnn' && info.type !== 'gpu';
    const isChosen = request.provider_options?.htp_performance_mode !== undefined;
    return applies && !isChosen ? new BurstMode(sessions) : undefined;
  }

  /** Calls must take turns. */
  async during<Result>(work: () => Promise<Result>): Promise<Result> {
    clearTimeout(this.timer);
    if (!this.isOn) this.turn(true);
    try {
      return await work();
    } finally {
      this.timer = setTimeout(() => this.turn(false), REST_AFTER_MS).unref();
    }
  }

  dispose(): void {
    clearTimeout(this.timer);
  }

  private turn(isOn: boolean): void {
    this.isOn = isOn;
    for (const { runtime, pointer } of this.sessions) {
      try {
        runtime.call('SetEpDynamicOptions', pointer, [OPTION], [isOn ? 'burst' : RESTING], 1);
      } catch {
        // The stage still runs, at the driver's own clocks.
      }
    }
  }
}
