// Preloaded into a host. Answers each message with its event loop's longest stall since the last.
import { monitorEventLoopDelay } from 'node:perf_hooks';

const delays = monitorEventLoopDelay({ resolution: 2 });
delays.enable();

process.on('message', () => {
  // A stall is recorded only when the monitor's timer next runs.
  setTimeout(() => {
    const longestMs = delays.max / 1e6;
    delays.reset();
    // Nor is any recorded before that timer has run once.
    setTimeout(() => process.send?.(longestMs), 10);
  }, 10);
});
process.channel?.unref();
