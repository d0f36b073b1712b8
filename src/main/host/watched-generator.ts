import { EventEmitter } from 'node:events';
import { Generator, type Generation, type GenerationListener } from '../generate/generator.ts';
import type { GenerationRequest } from '../generate/request.ts';

/** A generator that tells of each generation that it finishes, whoever asked for it. */
export class WatchedGenerator extends Generator {
  readonly events = new EventEmitter<{ finished: [Generation] }>();

  override async answer(
    request: GenerationRequest,
    listener: GenerationListener,
  ): Promise<Generation> {
    const generation = await super.answer(request, listener);
    this.events.emit('finished', generation);
    return generation;
  }
}
