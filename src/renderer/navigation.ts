import { create } from 'zustand';

/** In the order of the sidebar, and of Ctrl+1 to Ctrl+7. */
export const SCREEN_LINKS = [
  { screen: 'overview', label: 'Overview' },
  { screen: 'chat', label: 'Chat' },
  { screen: 'models', label: 'Models' },
  { screen: 'memory', label: 'Memory' },
  { screen: 'devices', label: 'Devices' },
  { screen: 'network', label: 'Network' },
  { screen: 'settings', label: 'Settings' },
] as const;
export type Screen = (typeof SCREEN_LINKS)[number]['screen'];

export interface Place {
  readonly screen: Screen;
  /** The model whose page is open. */
  readonly model?: string;
  /** Whether the page runs its model at once. Otherwise, looking at a page must not take memory. */
  readonly isJustAdded?: boolean;
}

export const usePlace = create<Place>(() => ({ screen: 'overview' }));

export function goTo(place: Place): void {
  usePlace.setState(place, true);
}
