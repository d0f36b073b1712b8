import { create } from 'zustand';

/** In the order of the sidebar, and of Ctrl+1 to Ctrl+8. */
export const SCREEN_LINKS = [
  { screen: 'overview', label: 'Overview' },
  { screen: 'chat', label: 'Chat' },
  { screen: 'models', label: 'Models' },
  { screen: 'memory', label: 'Memory' },
  { screen: 'devices', label: 'Devices' },
  { screen: 'network', label: 'Network' },
  { screen: 'connect', label: 'Connect' },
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

/** The place that the page's address names, as `#/models/NAME` does. */
function placeInAddress(): Place {
  const [, name, model] = location.hash.split('/');
  const screen = SCREEN_LINKS.find((link) => link.screen === name)?.screen ?? 'overview';
  try {
    return model ? { screen, model: decodeURIComponent(model) } : { screen };
  } catch {
    return { screen };
  }
}

function fragmentOf({ screen, model }: Place): string {
  if (model !== undefined) return `#/${screen}/${encodeURIComponent(model)}`;
  return screen === 'overview' ? '' : `#/${screen}`;
}

export const usePlace = create<Place>(placeInAddress);
addEventListener('popstate', () => usePlace.setState(placeInAddress(), true));

/** Back and a reload work as on any site. */
export function goTo(place: Place): void {
  const fragment = fragmentOf(place);
  if (fragment !== location.hash) history.pushState(null, '', location.pathname + fragment);
  usePlace.setState(place, true);
}
