import type { Command } from 'commander';
import type { Result } from '../../shared/bridge.ts';
import { describeTime } from '../../shared/schedule.ts';
import { toNumber, type CommandKit } from './kit.ts';

const DEFAULT_PAUSE_MINUTES = 60;

function describePause({ paused_until: until }: Result<'pause'>): string {
  return until === null
    ? 'Lending is not paused.'
    : `Lending is paused until ${describeTime(new Date(until), new Date())}.`;
}

export function addLendingCommands({ program, define, ask }: CommandKit): void {
  define(program, 'pause', 'take back what is lent, and lend nothing for a while')
    .argument('[MINUTES]', 'for how long, up to a week', toNumber, DEFAULT_PAUSE_MINUTES)
    .action((minutes: number, _options: unknown, command: Command) =>
      ask(command, 'pause', { minutes }, describePause),
    );
  define(program, 'resume', 'end a pause of lending').action(
    (_options: unknown, command: Command) => ask(command, 'pause', { minutes: 0 }, describePause),
  );
}
