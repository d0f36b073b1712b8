import { randomUUID } from 'node:crypto';
import { EventEmitter } from 'node:events';
import { z } from 'zod';
import type { Notice } from '../../shared/status.ts';

const FILE = 'notices.json';
const MOST_NOTICES = 100;

const storedSchema = z.array(z.object({ id: z.string(), text: z.string(), printed: z.boolean() }));
type Stored = z.infer<typeof storedSchema>;

/** Notices are raised when the disk is in trouble too, so storing one must never fail. */
interface Files {
  readCache(name: string, schema: typeof storedSchema): Stored | undefined;
  writeCache(name: string, value: Stored): void;
}

/**
 * What the owner must not miss, though nobody may be looking when it happens. The window shows a
 * notice until it is dismissed, and the command line prints it once.
 */
export class Notices extends EventEmitter<{ added: [text: string] }> {
  private loaded: Stored | undefined;

  constructor(private readonly files: Files) {
    super();
  }

  /** A text that is there already is not added again. */
  add(text: string): void {
    if (this.stored.some((notice) => notice.text === text)) return;
    this.save([...this.stored, { id: randomUUID(), text, printed: false }].slice(-MOST_NOTICES));
    this.emit('added', text);
  }

  list(): Notice[] {
    return this.stored.map(({ id, text }) => ({ id, text }));
  }

  /** The texts that no command has printed yet. From now on they count as printed. */
  takeUnprinted(): string[] {
    const texts = this.stored.filter(({ printed }) => !printed).map(({ text }) => text);
    if (texts.length > 0) this.save(this.stored.map((notice) => ({ ...notice, printed: true })));
    return texts;
  }

  dismiss(id: string): void {
    this.save(this.stored.filter((notice) => notice.id !== id));
  }

  /** The file is read only at the first use, when this process already holds the home's lock. */
  private get stored(): Stored {
    return (this.loaded ??= this.files.readCache(FILE, storedSchema) ?? []);
  }

  private save(notices: Stored): void {
    this.loaded = notices;
    this.files.writeCache(FILE, notices);
  }
}
