import type { Status } from '../../shared/status.ts';

/** Windows keeps no more of a tooltip. */
const TOOLTIP_CHARACTERS = 127;
const MENU_LINE = /\S.{0,55}(?=\s|$)|\S{56}/g;

const HEADLINES = {
  lending: 'Lending this PC',
  resting: 'Not lending',
  paused: 'Lending is paused',
  lost: 'The host does not answer',
};
export type Look = keyof typeof HEADLINES;

export interface TrayState {
  readonly look: Look;
  readonly tooltip: string;
  /** The menu's first items, which only inform. */
  readonly lines: readonly string[];
  readonly offer: 'pause' | 'resume' | undefined;
}

function lookOf(status: Status | undefined): Look {
  if (!status) return 'lost';
  if (status.lending.paused_until !== null) return 'paused';
  return status.contributing ? 'lending' : 'resting';
}

function offerOf(look: Look, status: Status | undefined): TrayState['offer'] {
  if (look === 'paused') return 'resume';
  return status?.network && status.settings.contribute !== 'never' ? 'pause' : undefined;
}

export function trayStateOf(status: Status | undefined): TrayState {
  const look = lookOf(status);
  const reason = status?.contributing_reason ?? 'Start it again, or quit and open Stagecoach.';
  const tooltip = `Stagecoach: ${HEADLINES[look]}\n${reason}`;
  return {
    look,
    tooltip:
      tooltip.length > TOOLTIP_CHARACTERS
        ? `${tooltip.slice(0, TOOLTIP_CHARACTERS - 1)}…`
        : tooltip,
    // Menus don't wrap, and take a single & for the mark of a shortcut.
    lines: [HEADLINES[look], ...(reason.match(MENU_LINE) ?? [])].map((line) =>
      line.replaceAll('&', '&&'),
    ),
    offer: offerOf(look, status),
  };
}
