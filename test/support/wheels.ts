import { execFileSync } from 'node:child_process';
import fs from 'node:fs';
import http from 'node:http';
import path from 'node:path';
import { zipSync } from 'fflate';
import { onTestFinished, vi } from 'vitest';
import { cachedFolder, sha256 } from '../../scripts/package/cache.ts';
import { PLUGIN_PACKAGES, type PluginPackage } from '../../src/main/stages/plugins/packages.ts';
import { listen } from './hub-server.ts';

/** Stands in for PyPI's files until the test ends, with these wheels by their paths. */
export async function serveWheels(wheels: Record<string, Uint8Array>) {
  const site = {
    requests: [] as http.IncomingMessage[],
    /** May answer a request itself. */
    intercept: (() => false) as (response: http.ServerResponse, wheel: Uint8Array) => unknown,
  };
  const server = http.createServer((request, response) => {
    site.requests.push(request);
    const wheel = wheels[request.url!.replace('/packages/', '')];
    if (!wheel) return response.writeHead(404).end();
    const start = Number(/^bytes=(\d+)-$/.exec(request.headers.range ?? '')?.[1] ?? 0);
    return (
      site.intercept(response, wheel) ||
      response.writeHead(start > 0 ? 206 : 200).end(wheel.subarray(start))
    );
  });
  vi.stubEnv('STAGECOACH_PYPI_FILES', await listen(server));
  onTestFinished(() => void vi.unstubAllEnvs());
  return site;
}

/** Makes these files the only package that hosts in this process know, for any processor. */
export async function pinWheel(
  files: Record<string, Uint8Array>,
  more: Partial<PluginPackage> = {},
) {
  const entries = Object.entries(files).map(([name, content]) => [`acme/${name}`, content]);
  const content = zipSync({
    ...Object.fromEntries(entries),
    'acme.dist-info/RECORD': Uint8Array.of(1),
  });
  const known = {
    ...{ name: 'onnxruntime-acme', version: '2.0.0', title: "Acme's provider", terms: 'its terms' },
    ...{ target: `${process.platform}-${process.arch}`, processors: /./, isShipped: false },
    ...{ wheel: 'ab/cd/acme.whl', bytes: content.length, sha256: sha256(content) },
    library: entries[0][0] as string,
    ...more,
  };
  const table = PLUGIN_PACKAGES as PluginPackage[];
  const real = table.splice(0, Infinity, known);
  onTestFinished(() => void table.splice(0, Infinity, ...real));
  return { known, site: await serveWheels({ [known.wheel]: content }) };
}

/** A maker's real wheel, as pip fetches it. */
export async function publishedWheel({ name, version, wheel }: PluginPackage) {
  const file = path.basename(wheel);
  const folder = await cachedFolder(`pip-${file}`, wheel, (empty) => {
    const platform = `--platform=${/([^-]+)\.whl$/.exec(file)![1]}`;
    const flags = [
      '--quiet',
      '--no-deps',
      '--only-binary=:all:',
      '--python-version=3.12',
      platform,
    ];
    const words = ['-m', 'pip', 'download', ...flags, '--dest', empty, `${name}==${version}`];
    execFileSync('python3', words, { stdio: 'pipe' });
  });
  return fs.readFileSync(path.join(folder, file));
}
