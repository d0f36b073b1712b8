import { create } from 'zustand';

export type Screen = 'models' | 'chat' | 'memory' | 'network';

export interface Place {
  readonly screen: Screen;
  /** The model whose page is open. */
  readonly model?: string;
  /** Only a model that was just added runs unasked: looking at a page must not take memory. */
  readonly isJustAdded?: boolean;
}

export const usePlace = create<Place>(() => ({ screen: 'models' }));

export function goTo(place: Place): void {
  usePlace.setState(place, true);
}
