import type { ReactNode } from 'react';

const PATHS = {
  wheel:
    'M12 2.5a9.5 9.5 0 1 0 0 19 9.5 9.5 0 0 0 0-19M12 9.5a2.5 2.5 0 1 0 0 5 2.5 2.5 0 0 0 0-5M12 2.5v7m0 5v7M2.5 12h7m5 0h7M5.3 5.3l4.9 4.9m3.6 3.6 4.9 4.9m0-13.4-4.9 4.9m-3.6 3.6-4.9 4.9',
  models: 'm12 3 8 4.5v9L12 21l-8-4.5v-9zM4 7.5l8 4.5 8-4.5M12 12v9',
  chat: 'M4 5h16v11h-9l-4 4v-4H4z',
  memory: 'M3 7h18v9H3zM7 16v3m5-3v3m5-3v3M8 10.5v2m4-2v2m4-2v2',
  network: 'M9.5 3h5v5h-5zM3 16h5v5H3zm13 0h5v5h-5zM12 8v4m-6.5 4v-4h13v4',
  drop: 'M12 4v11m-4.5-4.5L12 15l4.5-4.5M4 16v4h16v-4',
  back: 'm14 6-6 6 6 6',
};

export function Icon({ name }: { name: keyof typeof PATHS }): ReactNode {
  return (
    <svg className="icon" viewBox="0 0 24 24" aria-hidden>
      <path d={PATHS[name]} />
    </svg>
  );
}
