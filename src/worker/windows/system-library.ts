import koffi from 'koffi';
import type { NativeFunction } from '../../shared/native.ts';
import { inSystem32 } from '../../shared/windows.ts';

/** Binds a function of a library by its C prototype. Throws if there is no such function. */
export type Binder = (prototype: string) => NativeFunction;

/** koffi unloads a library once nothing refers to it. */
const loaded = new Map<string, ReturnType<typeof koffi.load>>();

export function openLibrary(file: string): Binder {
  const library = loaded.get(file) ?? koffi.load(file);
  loaded.set(file, library);
  return (prototype) => library.func(prototype);
}

/** Null on other systems. */
export function systemFile(...parts: string[]): string | null {
  return process.platform === 'win32' ? inSystem32(...parts) : null;
}

/** Null if the library or one of its functions is missing, as on an older Windows or under Wine. */
export function bindIfPresent<Api>(file: string | null, bind: (binder: Binder) => Api): Api | null {
  try {
    return file === null ? null : bind(openLibrary(file));
  } catch {
    return null;
  }
}

/** Whether an HRESULT is a failure. */
export function failed(result: unknown): boolean {
  return (result as number) < 0;
}
