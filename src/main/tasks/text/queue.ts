import { StagecoachError } from '../../../shared/errors.ts';
import { sum } from '../../../shared/lists.ts';
import { unlessAborted } from '../../../shared/waiting.ts';

interface Entry {
  readonly client: string;
  /** Set once it asks for its turn. */
  start?: () => void;
}

/** The requests for one model. */
interface Line {
  slots: number;
  readonly running: Set<Entry>;
  /** In the order of arrival. */
  readonly waiting: Set<Entry>;
  /** The clients that are here, in the order of their next turns. */
  clients: string[];
}

/** A request's place, from its arrival to its end. */
export interface Ticket {
  turn(signal: AbortSignal): Promise<void>;
  /** Tells how many sequences the model's route really holds. */
  learnSlots(slots: number): void;
  leave(): void;
}

/** Who generates next: clients take turns, and each client's requests go in the order of arrival. */
export class Queue {
  private readonly lines = new Map<string, Line>();

  get running(): number {
    return sum([...this.lines.values()].map(({ running }) => running.size));
  }

  /** The requests, of all models, for which there is no slot. */
  get waiting(): number {
    return sum([...this.lines.values()].map((line) => Math.max(0, -freeSlotsOf(line))));
  }

  /** `slots` is a guess, for a model that has no request yet. */
  join(model: string, client: string, limits: { slots: number; mostWaiting: number }): Ticket {
    const line: Line = this.lines.get(model) ?? {
      slots: limits.slots,
      running: new Set(),
      waiting: new Set(),
      clients: [],
    };
    if (freeSlotsOf(line) <= 0 && this.waiting >= limits.mostWaiting) {
      throw new StagecoachError(
        'too_many_requests',
        `Every slot of "${model}" is busy, and the queue holds ${this.waiting} of ${limits.mostWaiting} requests.`,
        'Try again shortly, or raise --max-queue or --parallel.',
      );
    }
    const entry: Entry = { client };
    this.lines.set(model, line);
    line.waiting.add(entry);
    if (!line.clients.includes(client)) admit(line, client);
    return {
      turn(signal) {
        const started = new Promise<void>((resolve) => (entry.start = resolve));
        advance(line);
        return unlessAborted(started, signal);
      },
      learnSlots(slots) {
        line.slots = slots;
        advance(line);
      },
      leave: () => {
        line.waiting.delete(entry);
        line.running.delete(entry);
        const isHere = [...line.waiting, ...line.running].some((other) => other.client === client);
        if (!isHere) line.clients = line.clients.filter((other) => other !== client);
        if (line.waiting.size + line.running.size === 0) this.lines.delete(model);
        advance(line);
      },
    };
  }
}

function freeSlotsOf({ slots, running, waiting }: Line): number {
  return slots - running.size - waiting.size;
}

/** A newcomer goes behind the clients that only wait, or ever new ones would keep those out. */
function admit({ clients, running }: Line, newcomer: string): void {
  const busy = new Set([...running].map(({ client }) => client));
  clients.splice(clients.findLastIndex((client) => !busy.has(client)) + 1, 0, newcomer);
}

function advance(line: Line): void {
  while (line.running.size < line.slots) {
    const placeOf = ({ client }: Entry): number => line.clients.indexOf(client);
    const [next] = [...line.waiting]
      .filter(({ start }) => start)
      .sort((a, b) => placeOf(a) - placeOf(b));
    if (!next) return;
    line.clients = [...line.clients.filter((client) => client !== next.client), next.client];
    line.waiting.delete(next);
    line.running.add(next);
    next.start?.();
  }
}
