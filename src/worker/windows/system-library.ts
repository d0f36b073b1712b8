import path from 'node:path';
import koffi from 'koffi';
import type { NativeFunction } from '../runtime/library.ts';

/** Binds a function of a library by its C prototype. Throws if there is no such function. */
export type Binder = (prototype: string) => NativeFunction;

/** koffi unloads a library once nothing refers to it. */
const loaded = new Map<string, ReturnType<typeof koffi.load>>();

export function openLibrary(file: string): Binder {
  const library = loaded.get(file) ?? koffi.load(file);
  loaded.set(file, library);
  return (prototype) => library.func(prototype);
}

/** A file of Windows' own, by absolute path so that no other folder can supply it. Null elsewhere. */
export function systemFile(...parts: string[]): string | null {
  if (process.platform !== 'win32') return null;
  return path.join(process.env.SystemRoot ?? 'C:\\Windows', 'System32', ...parts);
}

/** Null if the library or one of its functions is missing, as on an older Windows or under Wine. */
export function bindIfPresent<Api>(file: string | null, bind: (binder: Binder) => Api): Api | null {
  try {
    return file === null ? null : bind(openLibrary(file));
  } catch {
    return null;
  }
}

/** Calls a function on another thread. */
export function callAsync(target: NativeFunction, ...parameters: unknown[]): Promise<unknown> {
  return new Promise((resolve, reject) => {
    target.async(...parameters, (error: Error | null, result: unknown) => {
      if (error) reject(error);
      else resolve(result);
    });
  });
}

/** Whether an HRESULT is a failure. */
export function failed(result: unknown): boolean {
  return (result as number) < 0;
}
