// One pass over a batch's items: as many groups are under way as the model's routes take, and their lines
// are written in the inputs' order.
import { setMaxListeners } from 'node:events';
import { StagecoachError } from '../../shared/errors.ts';
import { at, least, sum } from '../../shared/lists.ts';
import { KIB, MIB } from '../../shared/sizes.ts';
import { Changes, onAbort } from '../../shared/waiting.ts';
import type { SpotChecks } from '../placement/spot-checks.ts';
import { Attempts, type AttemptsParts, type Trace } from './attempts.ts';
import type { Item } from './items.ts';
import { formatLine, type Output, type Survey } from './output.ts';

/** Enough texts that those of about one length fill a run. The first groups are smaller, for early results. */
const GROUP = { first: 16, items: 256, characters: 64 * KIB };
/** These are prepared while the others run. */
const GROUPS_AHEAD = 2;
const MOST_RUNNING = 128;
/** What may wait in memory for an earlier group to end. */
const HELD = { groups: 4096, characters: 32 * MIB };
/** Nothing announces that a replica has come. */
const WIDTH_POLL_MS = 200;

export interface PassParts extends AttemptsParts {
  readonly output: Output;
  readonly survey: Survey;
  /** Files that have changed since then are done again. */
  readonly sinceMs: number;
  readonly checks: SpotChecks;
  /** Called once the output has no stale line left. */
  readonly onCurrent: () => void;
}

/** The lines of one group, on their way to the output. */
interface Slot extends Trace {
  readonly count: number;
  readonly isKept: boolean;
  text?: string;
  failed?: number;
}

export class Pass {
  /** The lines that the output has, and how many of them are errors. */
  readonly written = { done: 0, failed: 0 };
  private readonly ending = new AbortController();
  private readonly attempts: Attempts;
  private readonly changes = new Changes();
  private readonly slots: Slot[] = [];
  private readonly running = new Set<Promise<void>>();
  /** For each peer that has worked, the offset of its first line. */
  private readonly offsets = new Map<string, number>();
  private readonly wrongPeers = new Set<string>();
  private heldCharacters = 0;
  private isFed = false;

  constructor(private readonly parts: PassParts) {
    setMaxListeners(0, this.ending.signal);
    this.attempts = new Attempts({ ...parts, signal: this.ending.signal });
    this.written.done = parts.survey.kept;
  }

  /** Resolves with false if a peer was found to be wrong. Its lines are gone then, and another pass is due. */
  async run(): Promise<boolean> {
    const { output, survey, tally, checks, signal, onCurrent } = this.parts;
    const { ending, offsets, wrongPeers } = this;
    const onDropped = (peerId: string): void => {
      if (!offsets.has(peerId) && !this.slots.some(({ peers }) => peers.has(peerId))) return;
      wrongPeers.add(peerId);
      ending.abort();
    };
    const orEnd = (work: Promise<void>): Promise<void> =>
      work.catch((error: unknown) => ending.abort(error));
    Object.assign(tally, { total: survey.total, done: survey.kept, failed: 0 });
    await output.begin(survey);
    if (survey.isPrefix) onCurrent();
    const stopListening = onAbort(signal, () => ending.abort(signal.reason));
    checks.events.on('dropped', onDropped);
    await Promise.all([orEnd(this.feed()), orEnd(this.write())]);
    await Promise.all(this.running);
    if (offsets.size > 0 && !ending.signal.aborted) await checks.settled();
    checks.events.off('dropped', onDropped);
    stopListening();
    const firstWrong = least([...wrongPeers].map((id) => offsets.get(id) ?? Infinity));
    if (firstWrong < Infinity) await output.truncate(firstWrong);
    await output.sync();
    signal.throwIfAborted();
    if (wrongPeers.size > 0) return false;
    ending.signal.throwIfAborted();
    return true;
  }

  private async feed(): Promise<void> {
    const { work, output, survey, sinceMs } = this.parts;
    let [group, characters, most, number, kept] = [[] as Item[], 0, GROUP.first, 0, 0];
    const flush = async (): Promise<void> => {
      if (group.length > 0) await this.start(group, number - group.length + 1);
      if (group.length === most) most = Math.min(2 * most, GROUP.items);
      [group, characters] = [[], 0];
    };
    for await (const { item, kept: line } of output.match(work.items(), sinceMs, survey.keptEnd)) {
      this.ending.signal.throwIfAborted();
      if (!line && survey.isPrefix && kept < survey.kept) throw inputsChanged();
      const isSmall = !line && item.content.kind !== 'fault' && work.isSmall(item);
      if (!isSmall) await flush();
      number += 1;
      if (line) {
        kept += 1;
        if (!survey.isPrefix) await this.keep(line.text, number);
        continue;
      }
      group.push(item);
      characters += item.characters;
      if (!isSmall || group.length >= most || characters >= GROUP.characters) await flush();
    }
    await flush();
    if (kept < survey.kept) throw inputsChanged();
    this.parts.tally.total = number;
    this.isFed = true;
    this.changes.notify();
  }

  private async keep(text: string, first: number): Promise<void> {
    await this.changes.until(() => this.hasRoom, Infinity, this.ending.signal);
    const slot: Slot = { first, count: 1, isKept: true, peers: new Set() };
    this.slots.push(slot);
    this.fill(slot, `${text.trimEnd()}\n`);
  }

  private async start(items: readonly Item[], first: number): Promise<void> {
    const { attempts, changes, running, ending } = this;
    const { mostAtOnce = MOST_RUNNING } = this.parts.work;
    const mayStart = (): boolean =>
      this.hasRoom && running.size < Math.min(attempts.width + GROUPS_AHEAD, mostAtOnce);
    while (!(await changes.until(mayStart, WIDTH_POLL_MS, ending.signal)));
    const slot: Slot = { first, count: items.length, isKept: false, peers: new Set() };
    this.slots.push(slot);
    const ended: Promise<void> = attempts
      .outcomes(items, slot)
      .then((outcomes) => {
        slot.failed = outcomes.filter((outcome) => 'error' in outcome).length;
        this.fill(slot, items.map((item, index) => formatLine(item, at(outcomes, index))).join(''));
      })
      .catch((error: unknown) => ending.abort(error))
      .finally(() => {
        running.delete(ended);
        changes.notify();
      });
    running.add(ended);
  }

  private get hasRoom(): boolean {
    return this.slots.length < HELD.groups && this.heldCharacters < HELD.characters;
  }

  private fill(slot: Slot, text: string): void {
    slot.text = text;
    this.heldCharacters += text.length;
    this.changes.notify();
  }

  private async write(): Promise<void> {
    const { output, survey, onCurrent } = this.parts;
    const { slots, changes, offsets, written } = this;
    for (let [kept, done, failed] = [0, survey.isPrefix ? survey.kept : 0, 0]; ;) {
      const isDue = (): boolean => (slots[0] ? slots[0].text !== undefined : this.isFed);
      await changes.until(isDue, Infinity, this.ending.signal);
      if (slots.length === 0) return;
      const unfinished = slots.findIndex(({ text }) => text === undefined);
      const ready = slots.slice(0, unfinished < 0 ? undefined : unfinished);
      const text = ready.map((slot) => slot.text).join('');
      for (const id of ready.flatMap(({ peers }) => [...peers]))
        if (!offsets.has(id)) offsets.set(id, output.bytes);
      await output.append(text);
      slots.splice(0, ready.length);
      this.heldCharacters -= text.length;
      changes.notify();
      kept += ready.filter(({ isKept }) => isKept).length;
      done += sum(ready.map(({ count }) => count));
      failed += sum(ready.map((slot) => slot.failed ?? 0));
      if (output.isDrafting && kept === survey.kept) {
        await output.adoptDraft();
        onCurrent();
      }
      if (!output.isDrafting) Object.assign(written, { done, failed });
    }
  }
}

function inputsChanged(): StagecoachError {
  const message = 'The inputs changed while the batch was starting.';
  return new StagecoachError('file_unreadable', message, 'Run it again.');
}
