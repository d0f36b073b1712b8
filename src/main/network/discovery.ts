import type { Settings } from '../../shared/settings.ts';
import { lanAddresses } from './links/interfaces.ts';
import type { Internet, InternetParts } from './links/internet.ts';
import { Lan } from './links/lan.ts';
import { tagOf, type Invite } from './members/invite.ts';

/** If this much time has passed between two ticks, the PC has slept. */
const SLEEP_MS = 10_000;
const INTERFACES_INTERVAL_MS = 3_000;

type Parts = Pick<InternetParts, 'keyPair' | 'port' | 'accept' | 'isMember' | 'upload' | 'relays'>;

/** Looks for members on the LAN and the internet, as far as the settings or the invite allow. */
export class Discovery {
  lan: Lan | undefined;
  internet: Internet | undefined;
  private interfaces: { addresses: string[]; atMs: number };
  private tickedAtMs = Date.now();

  private constructor(
    readonly mode: Invite['discovery'],
    readonly bootstrap: readonly string[],
    private readonly host: string,
  ) {
    this.interfaces = { addresses: lanAddresses(host), atMs: Date.now() };
  }

  static methodOf(settings: Settings, invite: Invite): Pick<Invite, 'discovery' | 'bootstrap'> {
    return {
      discovery: settings.discovery ?? invite.discovery,
      bootstrap: settings.bootstrap.length > 0 ? settings.bootstrap : invite.bootstrap,
    };
  }

  static async start(settings: Settings, invite: Invite, parts: Parts): Promise<Discovery> {
    const { discovery: mode, bootstrap } = Discovery.methodOf(settings, invite);
    const { peer_host: host } = settings;
    const discovery = new Discovery(mode, bootstrap, host);
    const tag = tagOf(invite);
    if (mode === 'internet') {
      // Imported here, so that hosts which stay on their LAN never load the DHT's native addon.
      const { Internet } = await import('./links/internet.ts');
      const nodes = bootstrap.length > 0 ? bootstrap : 'public';
      discovery.internet = new Internet({ ...parts, tag, host, bootstrap: nodes });
    }
    if (mode !== 'off') discovery.lan = new Lan(tag, parts.port);
    discovery.lan?.use(discovery.interfaces.addresses);
    return discovery;
  }

  /** Returns whether this PC has slept, or its addresses have changed. */
  tick(isAlone: boolean, mayRelay: boolean): boolean {
    const nowMs = Date.now();
    let hasMoved = Math.abs(nowMs - this.tickedAtMs) > SLEEP_MS;
    this.tickedAtMs = nowMs;
    if (Math.abs(nowMs - this.interfaces.atMs) > INTERFACES_INTERVAL_MS) {
      const addresses = lanAddresses(this.host);
      hasMoved ||= addresses.join() !== this.interfaces.addresses.join();
      this.interfaces = { addresses, atMs: nowMs };
    }
    if (hasMoved) {
      this.lan?.use(this.interfaces.addresses);
      this.internet?.refresh();
    }
    this.lan?.tick(isAlone);
    this.internet?.tick(isAlone, mayRelay);
    return hasMoved;
  }

  async close(): Promise<void> {
    this.lan?.close();
    await this.internet?.close();
  }
}
