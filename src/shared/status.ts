import type { ErrorBody } from './errors.ts';
import type { Device } from './protocol/providers.ts';
import type { Settings } from './settings.ts';
import type { TensorInfo } from './tensor.ts';

/** Of work that takes a while. Without a total, it can't say how far it is. */
export interface Progress {
  readonly text: string;
  readonly done_bytes?: number;
  readonly total_bytes?: number;
}

export interface ModelSummary {
  readonly name: string;
  readonly id: string;
  readonly kind: 'graph' | 'stage_graph' | 'language';
  readonly bytes: number;
  readonly private: boolean;
  readonly kept: boolean;
  readonly added_at: string;
  /** Null unless it is a language model. */
  readonly layers: number | null;
  /** Whether it is a text encoder that gives embeddings. */
  readonly embeds: boolean;
  /** Empty for a language model. */
  readonly inputs: readonly TensorInfo[];
  readonly outputs: readonly TensorInfo[];
  /** Empty unless it is a stage graph. */
  readonly stages: readonly {
    name: string;
    inputs: readonly TensorInfo[];
    outputs: readonly TensorInfo[];
  }[];
  readonly edges: readonly { from: string; to: string }[];
  readonly notes: readonly string[];
}

export interface CatalogueEntry {
  /** What to give to `add`. */
  readonly source: string;
  readonly name: string;
  readonly parameters: number;
  readonly download_bytes: number;
  readonly stored_bytes: number;
  /** On one worker, with the context that is set. */
  readonly memory_bytes: number;
  /** `network` counts on the peers that lend now. */
  readonly fits: 'this_pc' | 'network' | 'nowhere';
}

/** What is measured of a loaded stage. */
export interface StageFigures {
  readonly device: Device;
  readonly provider: string;
  readonly pid: number;
  readonly fraction_on_target: number | null;
  readonly node_counts: Readonly<Record<string, number>>;
  readonly rss_bytes: number;
  readonly peak_rss_bytes: number;
  readonly runs: number;
  readonly active_sequences: number;
  /** Why the devices that were tried before this one were refused. */
  readonly refusals: readonly (ErrorBody & { device: Device })[];
}

export interface StageStatus extends StageFigures {
  readonly model: string;
  /** For people: a stage graph's name for the stage, or "embedding, layers 0–9". */
  readonly name: string;
  readonly layers: readonly [number, number] | null;
  /** The peer that runs the stage; null for this host. */
  readonly peer: { readonly id: string; readonly name: string } | null;
}

export interface RouteStatus {
  readonly model: string;
  readonly state: 'loading' | 'ready';
  /** While it is loading. */
  readonly progress: Progress | null;
  readonly stages: readonly StageStatus[];
}

export interface ReservationStatus {
  readonly owner: string;
  readonly device: Device;
  readonly bytes: number;
  readonly state: 'active' | 'quarantined';
}

export interface PeerStatus {
  readonly id: string;
  readonly name: string;
  readonly state: 'offline' | 'joining' | 'online';
  readonly rtt_ms: number | null;
  readonly contributing: boolean;
  readonly free_bytes: number;
}

export interface NetworkStatus {
  readonly is_founder: boolean;
  /** Where this host accepts links. */
  readonly address: string | null;
  /** Why an address that this host dials gives no link. */
  readonly problems: readonly (ErrorBody & { address: string })[];
}

export interface Status {
  readonly id: string;
  readonly name: string;
  readonly version: string;
  /** The HTTP address, if this host serves one. */
  readonly url: string | null;
  readonly contributing: boolean;
  /** Why it is or isn't lending, as a sentence. */
  readonly contributing_reason: string;
  readonly memory: {
    /** The machine's RAM. */
    readonly total_bytes: number;
    /** The owner's limit. */
    readonly capacity_bytes: number;
    readonly reserved_bytes: number;
    readonly reservations: readonly ReservationStatus[];
  };
  /** This host's workers, for its own models and for peers'. */
  readonly stages: readonly StageStatus[];
  readonly peers: readonly PeerStatus[];
  /** Null outside a network. */
  readonly network: NetworkStatus | null;
  readonly models: readonly ModelSummary[];
  readonly routes: readonly RouteStatus[];
  /** The settings in force, flags included. */
  readonly settings: Omit<Settings, 'api_key'>;
}
