// The makers' providers that a package ships.
import fs from 'node:fs';
import path from 'node:path';
import {
  PLUGIN_PACKAGES,
  versionsFolder,
  type PluginPackage,
} from '../../src/main/stages/plugins/packages.ts';
import { fetchWheel } from '../../src/main/stages/plugins/wheel.ts';
import { ignore } from '../../src/shared/waiting.ts';
import { cachedFolder } from './cache.ts';
import type { Target } from './target.ts';

export interface ShippedPlugin extends PluginPackage {
  readonly folder: string;
}

/** They stay as their makers signed them, with their licences beside them. */
export async function addPlugins(
  app: string,
  { platform, arch }: Target,
): Promise<ShippedPlugin[]> {
  const shipped: ShippedPlugin[] = [];
  for (const known of PLUGIN_PACKAGES) {
    if (!known.isShipped || known.target !== `${platform}-${arch}`) continue;
    const unpacked = await cachedFolder(`wheel-${known.name}-${arch}`, known.sha256, (empty) =>
      fetchWheel(known, empty, ignore),
    );
    const folder = path.join(versionsFolder(path.join(app, 'resources'), known), known.version);
    fs.cpSync(unpacked, folder, { recursive: true });
    shipped.push({ ...known, folder });
  }
  return shipped;
}
