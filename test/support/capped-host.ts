import { vi } from 'vitest';
import { json, ON_LOOPBACK, serve } from './cli.ts';
import { newFolder, SAMPLE } from './folders.ts';

/** `stagecoach serve` with the sample and a network, in a process that ends if its heap passes 128 MiB. */
export async function cappedHost() {
  const home = newFolder();
  vi.stubEnv('NODE_OPTIONS', '--max-old-space-size=128');
  const host = await serve(home, ...ON_LOOPBACK).finally(() => vi.unstubAllEnvs());
  return {
    ...host,
    addSample: () => json(home, 'add', SAMPLE),
    async found() {
      const { invite } = await json(home, 'network', 'create');
      const { network } = await json(home, 'status');
      return { invite, address: network.address };
    },
    isHealthy: async () => (await fetch(`${host.url}/health`)).ok,
  };
}
