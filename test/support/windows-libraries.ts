import fs from 'node:fs';
import { cLibrary, logOf } from './c-library.ts';

export interface CatalogProvider {
  name: string;
  /** The path that the catalog gives for it, once a process has made it ready. */
  library: string;
  version?: string;
  installed?: boolean;
  /** An HRESULT with which making it ready fails: halfway, if that is a download. */
  failure?: number;
  /** How long each quarter of its download takes. */
  stepMs?: number;
}

/** A library with the Windows ML catalog's functions. What one process installs, all see. */
export function catalogLibrary(providers: CatalogProvider[]) {
  const library = cLibrary('windows-catalog');
  const lines = providers.map(
    ({ name, version = '1.0.0', failure = 0, stepMs = 1, library: path }) =>
      `${name} ${version} ${failure} ${stepMs} ${path}\n`,
  );
  fs.writeFileSync(`${library}.providers`, lines.join(''));
  for (const { name, installed } of providers) {
    if (installed) fs.writeFileSync(`${library}.${name}`, '');
  }
  /** `download NAME`, `cancel NAME` and `close NAME`, in order. */
  const events = () => logOf(library);
  const downloads = () => events().filter((event) => event.startsWith('download')).length;
  /** As an update does: the catalog names another file, and the old one is gone. */
  const move = (from: string, to: string) => {
    fs.writeFileSync(`${library}.providers`, lines.join('').replace(from, to));
    fs.rmSync(from);
  };
  return { library, events, downloads, move };
}

/** A library that stands in for pdh.dll, dxcore.dll, kernel32.dll and kernelbase.dll. */
export const systemLibrary = () => cLibrary('windows-system');
