import type { ErrorBody } from './errors.ts';
import type { Device } from './protocol/providers.ts';
import type { Settings } from './settings.ts';

export interface PeerStatus {
  readonly id: string;
  readonly name: string;
  readonly state: 'offline' | 'joining' | 'online';
  /** Null while it is offline. */
  readonly version: string | null;
  /** How this host reaches it now. In a large network, most members have no link here. */
  readonly link: 'direct' | 'relayed' | null;
  readonly rtt_ms: number | null;
  readonly contributing: boolean;
  readonly free_bytes: number;
  /** Empty while it is offline. */
  readonly devices: readonly { type: Device; name: string }[];
  /** How often its results were computed again, and agreed. */
  readonly checks_passed: number;
  /** A banned peer is a last resort. A dropped one is not used at all. */
  readonly ban: { until: string; reason: string; dropped: boolean } | null;
}

/** Who holds which layers of a language model now. */
export interface LayerMap {
  readonly model: string;
  readonly layers: number;
  readonly spans: readonly {
    peer: { readonly id: string; readonly name: string } | null;
    layers: readonly [number, number];
  }[];
}

/** A model that an online member has added, and shares. */
export interface SharedModel {
  readonly id: string;
  readonly name: string;
  readonly kind: string;
  readonly tasks: readonly string[];
  readonly bytes: number;
  readonly dtype: string | null;
  readonly quantization: string | null;
  /** Of an adapter: the id of its base. */
  readonly base?: string;
  /** The names of the members that have it. */
  readonly hosts: readonly string[];
  /** Whether this host would run it for others. */
  readonly approved: boolean;
  /** Set if its name means another model on this host: one that was added here, or a peer's. */
  readonly name_taken_by: 'own' | 'borrowed' | null;
}

export interface NetworkStatus {
  readonly is_founder: boolean;
  readonly discovery: NonNullable<Settings['discovery']>;
  /** Where this host accepts links. */
  readonly address: string | null;
  /** Whether it relays for members that can't reach each other. */
  readonly is_relay: boolean;
  /**
   * What Windows Firewall does with links to this host; null if that is unknown. It is `too_wide`
   * while a rule of Stagecoach's opens every port.
   */
  readonly firewall: 'open' | 'blocked' | 'too_wide' | null;
  /** Why a host that this one dials gives no link. */
  readonly problems: readonly (ErrorBody & { address: string })[];
  readonly models: readonly SharedModel[];
  /** For each language model that this host has, or lends to. */
  readonly layer_maps: readonly LayerMap[];
}
