import fs from 'node:fs';
import os from 'node:os';
import path from 'node:path';

/** What the desktop's own settings add to an entry that they switch off. */
const SWITCHED_OFF = /^(Hidden=true|X-GNOME-Autostart-enabled=false)$/gm;

/** A word is escaped twice: for the command line, and then as the value of a key. */
function quote(word: string): string {
  const escaped = word.replace(/["`$\\]/g, '\\$&').replaceAll('%', '%%');
  return `"${escaped.replaceAll('\\', '\\\\').replaceAll('\n', '\\n')}"`;
}

/** Writes the freedesktop.org entry that runs `command` at login, or without one deletes it. */
export function setAutostartFile(name: string, command: readonly string[] | undefined): void {
  const { XDG_CONFIG_HOME = '' } = process.env;
  const folder = path.join(XDG_CONFIG_HOME || path.join(os.homedir(), '.config'), 'autostart');
  const file = path.join(folder, `${name.toLowerCase()}.desktop`);
  if (!command) {
    fs.rmSync(file, { force: true });
    return;
  }
  const before = fs.existsSync(file) ? fs.readFileSync(file, 'utf8') : '';
  const lines = [
    '[Desktop Entry]',
    'Type=Application',
    'Name=Stagecoach',
    `Exec=${command.map(quote).join(' ')}`,
    ...(before.match(SWITCHED_OFF) ?? []),
  ];
  fs.mkdirSync(folder, { recursive: true });
  fs.writeFileSync(file, `${lines.join('\n')}\n`);
}
