import type { Settings } from '../../shared/settings.ts';
import { lanAddresses } from './links/interfaces.ts';
import type { Internet, InternetParts } from './links/internet.ts';
import { Lan } from './links/lan.ts';
import { tagOf, type Invite } from './members/invite.ts';

/** A tick that comes this late follows a sleep. */
const SLEEP_MS = 10_000;
const INTERFACES_INTERVAL_MS = 3_000;

type Joints = Pick<InternetParts, 'keyPair' | 'port' | 'accept' | 'isMember' | 'upload' | 'relays'>;

/** The means of finding members that the settings, or else the invite, allow. */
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

  static wayOf(settings: Settings, invite: Invite): Pick<Invite, 'discovery' | 'bootstrap'> {
    return {
      discovery: settings.discovery ?? invite.discovery,
      bootstrap: settings.bootstrap.length > 0 ? settings.bootstrap : invite.bootstrap,
    };
  }

  static async start(settings: Settings, invite: Invite, joints: Joints): Promise<Discovery> {
    const { discovery: mode, bootstrap } = Discovery.wayOf(settings, invite);
    const { peer_host: host } = settings;
    const discovery = new Discovery(mode, bootstrap, host);
    const tag = tagOf(invite);
    if (mode === 'internet') {
      // Its addon is loaded only by those who use it.
      const { Internet } = await import('./links/internet.ts');
      const nodes = bootstrap.length > 0 ? bootstrap : 'public';
      discovery.internet = new Internet({ ...joints, tag, host, bootstrap: nodes });
    }
    if (mode !== 'off') discovery.lan = new Lan(tag, joints.port);
    discovery.lan?.use(discovery.interfaces.addresses);
    return discovery;
  }

  get isOff(): boolean {
    return this.mode === 'off';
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
