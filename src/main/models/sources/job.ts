import type { Quantization } from '../../../shared/bridge.ts';
import type { TokenSource } from '../../../shared/hub.ts';
import type { QdqFormat } from '../../../shared/qdq.ts';
import type { Device } from '../../../shared/protocol/providers.ts';
import type { Progress } from '../../../shared/status.ts';
import type { TaskSettings } from '../../../shared/task-settings.ts';
import type { Blobs } from '../blobs.ts';
import type { Manifest } from '../manifest.ts';
import type { Summary } from '../qdq/calibration.ts';
import type { ModelFiles } from './model-files.ts';

/** A model in the store, which an adapter may be for, or a stage graph may name. */
export interface StoredModel {
  readonly id: string;
  readonly name: string;
  /** The names that it had before, or that its source suggested. */
  readonly aliases: readonly string[];
}

export interface HubToken {
  readonly source: TokenSource;
  readonly text: string;
}

/** See qdq.ts. There is a summary for each stage that has been measured. */
export type QdqStep =
  | { readonly kind: 'prepare' }
  | {
      readonly kind: 'round';
      readonly format: QdqFormat;
      readonly summaries: readonly (Summary | null)[];
    };

export interface ImportRequest {
  /** An absolute path, or a Hugging Face id or URL. */
  readonly source: string;
  readonly hubToken?: HubToken;
  readonly quantize?: Quantization;
  /** Of a folder, the only files to consider. */
  readonly only?: readonly string[];
  /** Of a source that holds several models, the path of one inside it. */
  readonly pick?: string;
  /** A stage graph's manifest, in place of any that the source has. */
  readonly manifest?: unknown;
  /** What the owner says that a graph does. */
  readonly task?: TaskSettings;
  /** The id of a stored graph that is to get `task`. The source then has only the task's files, or is empty. */
  readonly restates?: string;
  /** With `restates`: the settings that the owner had said of it, and now leaves out. */
  readonly withdrawn?: readonly (keyof TaskSettings)[];
  /** With `restates`: that graph is to be quantised instead. */
  readonly qdq?: QdqStep;
  /** This PC's providers. With them, a graph that is compiled for another is refused before its download. */
  readonly providers?: readonly string[];
  /** Leaves a decoder as a plain graph, to be run on tensors. */
  readonly asGraph?: boolean;
  /** For an adapter: the base that the owner has named; or else the models that it may be for. */
  readonly base?: StoredModel;
  readonly models?: readonly StoredModel[];
  /** For a stage graph: the owner's models that its stages may name. */
  readonly graphs?: readonly StoredModel[];
  /** The store's blobs, from which an import reads what it needs of those models. */
  readonly storeFolder: string;
  /** Receives the blobs. The store is not touched until the import has succeeded. */
  readonly stagingFolder: string;
  readonly downloadFolder: string;
}

/** What a model from the hub was made of. */
export interface Download {
  /** Whether anybody can fetch all of it, without an account. */
  readonly isPublic: boolean;
  /** Its files and folders in `downloadFolder`. They stay until the model is stored. */
  readonly paths: readonly string[];
}

export interface ImportResult {
  readonly id: string;
  /** What the source suggests. The host makes sure that it is free. */
  readonly name: string;
  /** What the owner should hear about this import, such as files that were passed over. */
  readonly notes?: readonly string[];
  readonly download?: Download;
  /** Whether the source's adapter is still to be imported, with this as its base. */
  readonly isBase?: boolean;
  /** Tells its source again: the address on the hub, or a hash of its main file's path, size and time. */
  readonly fingerprint?: string;
  /** Of a shard's tar: its layers as `START-END`, and the hashes of the files that it holds. */
  readonly shard?: { readonly layers: string; readonly held: readonly string[] };
}

/** A model's manifest, with its name if its source states one. */
export interface NamedManifest {
  readonly manifest: Manifest;
  readonly name?: string;
  /** What to tell the owner, and not to keep in the manifest. */
  readonly notes?: readonly string[];
  /** Of an adapter: what its base is called here. */
  readonly baseName?: string;
}

export type Report = (progress: Progress) => void;

/** What each step of an import works with. */
export interface Job {
  readonly files: ModelFiles;
  readonly blobs: Blobs;
  readonly report: Report;
  readonly providers?: ImportRequest['providers'];
  /** The type of device that a config says its graphs are for. */
  readonly device?: Device;
}
