import type { Plugin, ProviderOffer } from '../shared/devices.ts';
import { listCatalog, readyInstalled } from './windows/catalog.ts';
import { installedProviderLibraries } from './windows/packages.ts';

/** Windows ML's library, if the owner names one other than the PC's own. */
export const CATALOG_LIBRARY = process.env.STAGECOACH_WINDOWS_ML;

/** What Windows offers and has installed. Nothing is downloaded. */
export async function vendorProviders(
  source: 'catalog' | 'packages',
): Promise<{ offers: ProviderOffer[]; plugins: Plugin[] }> {
  if (source === 'packages') {
    const libraries = await installedProviderLibraries();
    return {
      offers: [],
      plugins: libraries.map(({ library_path: path, version }) => ({ path, version })),
    };
  }
  const entries = listCatalog(CATALOG_LIBRARY);
  const plugins: Plugin[] = [];
  for (const { name, version, library_path: known } of entries.filter(
    ({ installed }) => installed,
  )) {
    // One that can't be readied says why when it is asked for its devices.
    const path = known ?? (await readyInstalled(name, CATALOG_LIBRARY).catch(() => name));
    plugins.push({ path, version, catalog: name });
  }
  return {
    offers: entries.map(({ name, version, installed }) => ({ name, version, installed })),
    plugins,
  };
}
