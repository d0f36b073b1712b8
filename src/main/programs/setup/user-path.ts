// The user's PATH in Windows' registry. NSIS's strings and setx both cut a long one short, and
// .NET's setter expands the %VARIABLES% in it for good.
import koffi from 'koffi';

/** A handle is its 32-bit constant, sign-extended. */
const CURRENT_USER = 0x80000001 | 0;
const KEY = 'Environment';
const NAME = 'Path';
const EXPANDABLE_TEXT = 2;
const ANY_TEXT_UNEXPANDED = 0x10000006;
const NOT_FOUND = 2;
const MOST_BYTES = 2 ** 20;
const ALL_WINDOWS = 0xffff;
const SETTING_CHANGED = 0x1a;
const SKIP_HUNG_WINDOWS = 2;
const WINDOW_TIMEOUT_MS = 1000;

const registry = koffi.load('advapi32.dll');
const getValue = registry.func(
  'int RegGetValueW(intptr_t, str16 key, str16 name, uint32_t flags, void *type, void *data, void *bytes)',
);
const setValue = registry.func(
  'int RegSetKeyValueW(intptr_t, str16 key, str16 name, uint32_t type, void *data, uint32_t bytes)',
);
const sendMessage = koffi
  .load('user32.dll')
  .func(
    'intptr_t SendMessageTimeoutW(intptr_t, uint32_t, size_t, str16, uint32_t, uint32_t, void *)',
  );

function isSameFolder(entry: string, folder: string): boolean {
  const plain = entry.replaceAll('"', '').trim().replace(/\\+$/, '');
  return plain.toLowerCase() === folder.toLowerCase();
}

export function withFolder(list: string, folder: string): string {
  if (list.split(';').some((entry) => isSameFolder(entry, folder))) return list;
  if (list === '') return folder;
  // A final semicolon stays final, so that removing the folder gives back the same text.
  return list.endsWith(';') ? `${list}${folder};` : `${list};${folder}`;
}

export function withoutFolder(list: string, folder: string): string {
  return list
    .split(';')
    .filter((entry) => !isSameFolder(entry, folder))
    .join(';');
}

function check(status: unknown, verb: string): void {
  if (status !== 0) throw new Error(`PATH could not be ${verb}: Windows error ${String(status)}.`);
}

function read(): { list: string; type: number } {
  const data = Buffer.alloc(MOST_BYTES);
  const type = new Uint32Array(1);
  const bytes = Uint32Array.of(MOST_BYTES);
  const status: unknown = getValue(CURRENT_USER, KEY, NAME, ANY_TEXT_UNEXPANDED, type, data, bytes);
  if (status === NOT_FOUND) return { list: '', type: EXPANDABLE_TEXT };
  check(status, 'read');
  const list = data.toString('utf16le', 0, bytes[0]).replace(/\0+$/, '');
  return { list, type: type[0] ?? EXPANDABLE_TEXT };
}

export function changeUserPath(change: (list: string) => string): void {
  const { list, type } = read();
  const changed = change(list);
  if (changed === list) return;
  const data = Buffer.from(`${changed}\0`, 'utf16le');
  check(setValue(CURRENT_USER, KEY, NAME, type, data, data.length), 'written');
  // Explorer then gives the new PATH to the terminals that it starts.
  sendMessage(ALL_WINDOWS, SETTING_CHANGED, 0, KEY, SKIP_HUNG_WINDOWS, WINDOW_TIMEOUT_MS, null);
}
