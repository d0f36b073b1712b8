// What the owner has typed or chosen in a form. It stays when the screen is left, and when the tab is reloaded.
import { create } from 'zustand';

const PREFIX = 'typed:';

const useTexts = create<Partial<Record<string, string>>>(() => ({}));

export function typedAt(key: string): string | undefined {
  return useTexts.getState()[key] ?? sessionStorage.getItem(PREFIX + key) ?? undefined;
}

function type(key: string, text: string): void {
  useTexts.setState({ [key]: text });
  try {
    sessionStorage.setItem(PREFIX + key, text);
  } catch {
    // The tab's storage holds a few megabytes. A reload must not bring an older text back.
    sessionStorage.removeItem(PREFIX + key);
  }
}

export function useTyped(key: string, initial = ''): [string, (text: string) => void] {
  const text = useTexts((texts) => texts[key]) ?? typedAt(key) ?? initial;
  return [text, (changed) => type(key, changed)];
}
