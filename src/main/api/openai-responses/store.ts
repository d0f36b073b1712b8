import { LRUCache } from 'lru-cache';
import { StagecoachError } from '../../../shared/errors.ts';
import { formatSize, KIB, MIB } from '../../../shared/sizes.ts';
import { itemSchema, type Item, type ResponsesRequest } from './request.ts';
import { responseIdOf, type Response } from './writer.ts';

const MOST_BYTES = 128 * MIB;
const KEPT_HOURS = 24;
/** What an entry costs beside its text: its key, its timer and its place in the lists. */
const ENTRY_BYTES = KIB;

interface Stored {
  /** The conversation before the response. */
  readonly items: Item[];
  readonly response: Response;
}

/**
 * The responses that later requests may go on from. They stay in memory, so that no client's text reaches the
 * disk. Whoever has a response's id may use it, and there is no list of them.
 */
export class ResponseStore {
  private readonly entries = new LRUCache<string, Buffer>({
    maxSize: MOST_BYTES,
    sizeCalculation: ({ length }) => length + ENTRY_BYTES,
    ttl: KEPT_HOURS * 3_600_000,
    ttlAutopurge: true,
  });

  put(stored: Stored): void {
    this.entries.set(stored.response.id, Buffer.from(JSON.stringify(stored)));
  }

  get(id: string, param?: string): Stored {
    const bytes = this.entries.get(id);
    if (bytes) return JSON.parse(bytes.toString()) as Stored;
    throw new StagecoachError(
      'not_found',
      `There is no response ${JSON.stringify(id.slice(0, 100))}. Up to ${formatSize(MOST_BYTES)} of them are kept for ${KEPT_HOURS} hours, until the server stops.`,
      'Send the whole conversation as "input".',
      param,
    );
  }

  delete(id: string): void {
    this.get(id);
    this.entries.delete(id);
  }

  /** A request's whole conversation: that of its previous response, and its input with the items that it refers to. */
  conversationOf({ previous_response_id: previous, input }: ResponsesRequest): Item[] {
    const outputs = new Map<string, Response['output']>();
    const seen = new Set<string>();
    const referred = (id: string): Item => {
      const responseId = responseIdOf(id);
      const output = outputs.get(responseId) ?? this.get(responseId, 'input').response.output;
      outputs.set(responseId, output);
      const item = output.find((one) => one.id === id);
      // Repeated references would make a huge prompt of a small request.
      if (item && seen.size < seen.add(id).size) return itemSchema.parse(item);
      const message = `The item ${JSON.stringify(id.slice(0, 100))} is ${item ? 'referred to twice' : 'unknown'}.`;
      throw new StagecoachError('invalid_request', message, 'Send the item itself.', 'input');
    };
    const given = (input ?? []).map((item) =>
      item.type === 'item_reference' ? referred(item.id) : item,
    );
    if (!previous) return given;
    const { items, response } = this.get(previous, 'previous_response_id');
    return [...items, ...response.output.map((item) => itemSchema.parse(item)), ...given];
  }
}
