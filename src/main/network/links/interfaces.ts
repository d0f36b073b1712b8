import os from 'node:os';
import { formatAddress, type Address } from '../../../shared/settings.ts';
import { ADVERT_LIMITS } from '../adverts/advert.ts';

/** Adapters of virtual machines, containers and VPNs. Systems often list them before the real ones. */
const VIRTUAL =
  /^(docker|br-|virbr|vmnet|vboxnet|tun|tap)|vEthernet|VirtualBox|VMware|WSL|Loopback/i;

const isAny = (host: string): boolean => host === '0.0.0.0' || host === '::';

/** This PC's IPv4 addresses beyond loopback on which `host` listens, the likeliest first. */
export function lanAddresses(host: string): string[] {
  const doubt = ({ name, address }: { name: string; address: string }): number =>
    Number(VIRTUAL.test(name)) + Number(address.startsWith('169.254.'));
  return Object.entries(os.networkInterfaces())
    .flatMap(([name, infos = []]) => infos.map((info) => ({ ...info, name })))
    .filter(({ family, internal }) => family === 'IPv4' && !internal)
    .filter(({ address }) => isAny(host) || address === host)
    .sort((a, b) => doubt(a) - doubt(b))
    .map(({ address }) => address);
}

/** The addresses at which other PCs may reach a listener. */
export function reachableAt({ host, port }: Address): string[] {
  if (port === 0) return [];
  const hosts = isAny(host) ? lanAddresses(host).slice(0, ADVERT_LIMITS.addresses) : [host];
  return hosts.map((one) => formatAddress({ host: one, port }));
}
