import net from 'node:net';
import os from 'node:os';
import { formatAddress, parseAddress, type Address } from '../../../shared/settings.ts';
import { ADVERT_LIMITS } from '../adverts/advert.ts';

/** Adapters of virtual machines, containers and VPNs. Systems often list them before the real ones. */
const VIRTUAL =
  /^(docker|br-|virbr|vmnet|vboxnet|tun|tap)|vEthernet|VirtualBox|VMware|WSL|Loopback/i;

function subnets(...texts: string[]): (host: string) => boolean {
  const list = new net.BlockList();
  const familyOf = (host: string): net.IPVersion => (net.isIPv6(host) ? 'ipv6' : 'ipv4');
  for (const [host = '', bits] of texts.map((text) => text.split('/')))
    list.addSubnet(host, Number(bits), familyOf(host));
  return (host) => list.check(host, familyOf(host));
}

const isLoopback = subnets('127.0.0.0/8', '::1/128');
const isLinkLocal = subnets('169.254.0.0/16', 'fe80::/10');
/** No peer is at these: "any" (which dials this PC), multicast, reserved, and cloud services. */
const isNoPc = subnets('0.0.0.0/8', '::/128', '224.0.0.0/3', 'ff00::/8', '169.254.169.0/24');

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

/**
 * Whether to dial an address that a member gives as its own. A name would have this PC look it up,
 * and loopback would reach programs that expect no other PC. So loopback and link-local addresses
 * count only if one of `familiar`, the hosts that this PC has or was given, is of that kind too.
 */
export function isFitToDial(address: string, familiar: readonly string[]): boolean {
  const host = parseAddress(address)?.host ?? '';
  if (net.isIP(host) === 0 || isNoPc(host)) return false;
  const hosts = familiar.map((one) => (one === 'localhost' ? '127.0.0.1' : one));
  return [isLoopback, isLinkLocal].every((isOfKind) => !isOfKind(host) || hosts.some(isOfKind));
}

/** The addresses at which other PCs may reach a listener. */
export function reachableAt({ host, port }: Address): string[] {
  if (port === 0) return [];
  const hosts = isAny(host) ? lanAddresses(host).slice(0, ADVERT_LIMITS.addresses) : [host];
  return hosts.map((one) => formatAddress({ host: one, port }));
}
