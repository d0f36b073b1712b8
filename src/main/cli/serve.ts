import { once } from 'node:events';
import { asStagecoachError, StagecoachError } from '../../shared/errors.ts';
import { unlessAborted } from '../../shared/waiting.ts';
import { serveAtSetAddress } from '../api/server.ts';
import { describeUncaught, openLogFile } from '../home/log-file.ts';
import { Host } from '../host.ts';
import { lockOrFindHost, type Context } from './session.ts';

/** Runs a host without a window, until it is interrupted. */
export async function serve(context: Context): Promise<void> {
  const { home, terminal } = context;
  const found = await lockOrFindHost(context);
  if ('url' in found) {
    const message = `A host is already running on ${home.folder}, at ${found.url}.`;
    throw new StagecoachError(
      'host_running',
      message,
      'Use that one, stop it, or name another --home.',
    );
  }
  const logToFile = openLogFile(home, 'serve');
  process.on('uncaughtExceptionMonitor', (error) => logToFile(describeUncaught(error)));
  const log = (line: string): void => {
    logToFile(line);
    terminal.log(line);
  };
  const printNotices = (): void => home.notices.takeUnprinted().forEach(log);
  printNotices();
  home.notices.on('added', printNotices);
  try {
    await runHost(context, found.unlock, log);
    logToFile('Stopped.');
  } catch (error) {
    logToFile(asStagecoachError(error).describe());
    throw error;
  }
}

/**
 * Scripts take the line that `serve` prints to mean that the shard that they named is ready. A shard
 * in the stored settings doesn't stop the start, since the owner may need the page to change it.
 */
async function loadShard({ shard, settings, home }: Host): Promise<void> {
  await shard.load().catch((thrown: unknown) => {
    const { code, message, remedy } = asStagecoachError(thrown);
    const failure = `The shard ${settings.current.shard ?? ''} can't be loaded. ${message}`;
    if (settings.isFlag('shard')) throw new StagecoachError(code, failure, remedy);
    home.notices.add(`${failure} ${remedy}`);
  });
}

async function runHost(
  { home, terminal, flags, signal }: Context,
  unlock: () => void,
  log: (line: string) => void,
): Promise<void> {
  const host = await Host.open({ home, unlock, flags, reach: 'listen', log });
  try {
    if (host.shard.wanted) await unlessAborted(loadShard(host), signal);
    const server = await serveAtSetAddress(host, false);
    const { url, uiUrl } = server;
    const peerAddress = host.network.status()?.address ?? null;
    const lines = [
      `API:   ${url}/v1`,
      `UI:    ${uiUrl}`,
      ...(peerAddress ? [`Peers: ${peerAddress}`] : []),
    ];
    if (terminal.isJson) terminal.log(`UI: ${uiUrl}`);
    terminal.result({ url, peer_address: peerAddress }, lines.join('\n'));
    if (peerAddress) log(host.lending.verdict().reason);
    if (!signal.aborted) await once(signal, 'abort');
    await server.close();
  } finally {
    await host.close();
  }
}
