import electronLog from 'electron-log/node';
import { MIB } from '../../shared/sizes.ts';
import { VERSION } from '../programs/installation.ts';
import type { Home } from './home.ts';

const MAX_ENTRY_CHARACTERS = 8000;

/** Nothing logs these on purpose, but an error's message or a worker's last words can quote one. */
const SECRETS = [
  /(stagecoach:\/\/join\/)[\w-]+/gi,
  /(\bBearer\s+)[^\s"']+/gi,
  /((?:token|secret|key_seed|api[-_]key)["']?\s*[=:]\s*["']?|--(?:token|api-key)\s+)[^\s"',]{8,}/gi,
  /\b(hf_)\w{20,}/g,
];

/** A line that starts with a date is always ours, whatever a peer calls itself. */
function entryOf(text: string): string {
  const safe = SECRETS.reduce(
    (rest, secret) => rest.replace(secret, '$1[hidden]'),
    text.slice(0, MAX_ENTRY_CHARACTERS),
  );
  const lines = safe.trimEnd().split(/[\n\u2028\u2029]/);
  return `${new Date().toISOString()} ${lines.map((line) => line.replace(/\p{Cc}/gu, '')).join('\n  ')}`;
}

/**
 * Starts logs/NAME.log, which becomes NAME.old.log at 1 MiB, and returns how to add to it. Lines are
 * written at once, so that the last before a crash is there. A log that can't be written stops nothing.
 */
export function openLogFile(home: Home, name: 'app' | 'serve'): (line: string) => void {
  const logger = electronLog.create({ logId: home.path(name) });
  const { file } = logger.transports;
  logger.transports.console.level = false;
  file.setAppName('stagecoach');
  file.resolvePathFn = () => home.path('logs', `${name}.log`);
  file.maxSize = MIB;
  file.writeOptions = { flag: 'a', mode: 0o600, encoding: 'utf8' };
  // The library's own would read % and braces in a line as formatting.
  file.transforms = [({ data }) => entryOf(String(data[0]))];
  const write = (line: string): void => logger.info(line);
  write(`Stagecoach ${VERSION} starts on ${process.platform} ${process.arch}, as ${process.pid}.`);
  return write;
}

/** Without the error's other properties, which may hold a request. */
export function describeUncaught(error: unknown): string {
  return `Uncaught: ${error instanceof Error ? (error.stack ?? error.message) : String(error)}`;
}
