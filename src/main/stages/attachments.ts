import { codeOf } from '../../shared/errors.ts';
import type { Progress } from '../../shared/status.ts';
import { ignore, unlessAborted } from '../../shared/waiting.ts';
import type { Adapter, AdapterWatch } from '../models/adapter.ts';

/** How many adapters stay loaded on a stage while no request uses them. */
export const MOST_UNUSED_ADAPTERS = 4;

/** Loads an adapter on a stage. Resolves with the function that unloads it. */
export type AdapterLoader = (
  adapter: Adapter,
  onProgress: (progress: Progress) => void,
) => Promise<() => Promise<void>>;

interface Attachment {
  readonly users: Set<AdapterWatch>;
  loading?: Promise<void>;
  /** Set once it is loaded. */
  unload?: () => Promise<void>;
  /** Whether it goes as soon as nobody uses it. */
  isUnwanted: boolean;
}

/** Which adapters a stage has, and who uses them. It loads them when needed, and unloads the longest unused. */
export class Attachments {
  /** By the adapters' ids, in the order of their last use. */
  private readonly all = new Map<string, Attachment>();

  constructor(private readonly load: AdapterLoader) {}

  /** The ids of those that are loaded. */
  get ids(): string[] {
    return [...this.all].flatMap(([id, { unload }]) => (unload ? id : []));
  }

  /** Resolves once steps may name the adapter. They may until the result is called. */
  async hold(adapter: Adapter, watch: AdapterWatch): Promise<() => void> {
    const { id } = adapter;
    const user = { ...watch };
    const attachment: Attachment = this.all.get(id) ?? { users: new Set(), isUnwanted: false };
    const release = (): void => {
      attachment.users.delete(user);
      void this.trim(MOST_UNUSED_ADAPTERS);
    };
    this.all.delete(id);
    this.all.set(id, attachment);
    attachment.users.add(user);
    attachment.isUnwanted = false;
    try {
      await unlessAborted((attachment.loading ??= this.attach(adapter, attachment)), watch.signal);
      return release;
    } catch (error) {
      release();
      throw error;
    }
  }

  /** Unloads an adapter now, or when its last user is done. */
  async drop(id: string): Promise<void> {
    const attachment = this.all.get(id);
    if (attachment) attachment.isUnwanted = true;
    await this.trim(MOST_UNUSED_ADAPTERS);
  }

  private async attach(adapter: Adapter, attachment: Attachment): Promise<void> {
    const load = (): ReturnType<AdapterLoader> =>
      this.load(adapter, (progress) => {
        for (const user of attachment.users) user.onProgress?.(progress);
      });
    try {
      attachment.unload = await load().catch(async (error: unknown) => {
        if (codeOf(error) === 'budget_exceeds_device' && (await this.trim(0))) return load();
        throw error;
      });
    } catch (error) {
      this.all.delete(adapter.id);
      throw error;
    }
    void this.trim(MOST_UNUSED_ADAPTERS);
  }

  /** Unloads all but the `kept` unused adapters that were used last. False if there was none to unload. */
  private async trim(kept: number): Promise<boolean> {
    const unused = [...this.all].filter(([, { users, unload }]) => unload && users.size === 0);
    const going = unused.filter(
      ([, { isUnwanted }], index) => isUnwanted || index < unused.length - kept,
    );
    for (const [id] of going) this.all.delete(id);
    // An unload fails only with its stage.
    await Promise.all(going.flatMap(([, { unload }]) => unload?.().catch(ignore) ?? []));
    return going.length > 0;
  }
}
