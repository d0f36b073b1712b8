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
  next: 'm10 6 6 6-6 6',
  overview: 'M3 12h4l2.5-7 5 14 2.5-7h4',
  devices: 'M6 6h12v12H6zm4 4h4v4h-4zM9.5 3v3m5-3v3m-5 12v3m5-3v3M3 9.5h3m-3 5h3m12-5h3m-3 5h3',
  settings:
    'M4 7h9m4 0h3M4 17h3m4 0h9M15 5a2 2 0 1 0 0 4 2 2 0 0 0 0-4M9 15a2 2 0 1 0 0 4 2 2 0 0 0 0-4',
  connect: 'M9 3v5m6-5v5M6 8h12v3a6 6 0 0 1-12 0zm6 9v4',
  close: 'm6 6 12 12M18 6 6 18',
  plus: 'M12 5v14M5 12h14',
  pause: 'M9 6v12m6-12v12',
  moon: 'M20 14.5A8.5 8.5 0 0 1 9.5 4 8.5 8.5 0 1 0 20 14.5',
  trash: 'M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13m-8 4v5m4-5v5',
  pin: 'M9 4h6l-1 6 3 4H7l3-4zm3 10v6',
  attach:
    'm19 11-7.5 7.5a4.6 4.6 0 0 1-6.5-6.5l8-8a3 3 0 0 1 4.3 4.3l-8 8a1.5 1.5 0 0 1-2.1-2.1L14.5 7',
  picture: 'M4 5h16v14H4zm0 11 5-5 4 4 2.5-2.5L20 17M15.5 8a1 1 0 1 0 0 2 1 1 0 0 0 0-2',
  sound: 'M4 10v4m4-7v10m4-13v16m4-12v8m4-5v2',
  text: 'M4 6h16M4 10h16M4 14h16M4 18h10',
  microphone: 'M9 6a3 3 0 0 1 6 0v5a3 3 0 0 1-6 0zm-3 5a6 6 0 0 0 12 0m-6 6v4',
  code: 'm8 8-4 4 4 4m8-8 4 4-4 4m-2.5-11-3 14',
};

export type IconName = keyof typeof PATHS;

export function Icon({ name }: { name: IconName }): ReactNode {
  return (
    <svg className="icon" viewBox="0 0 24 24" aria-hidden>
      <path d={PATHS[name]} />
    </svg>
  );
}

interface ButtonProperties {
  readonly icon: IconName;
  readonly label: string;
  readonly onClick: () => void;
}

export function IconButton({ icon, label, onClick }: ButtonProperties): ReactNode {
  return (
    <button
      type="button"
      className="quiet square"
      aria-label={label}
      title={label}
      onClick={onClick}
    >
      <Icon name={icon} />
    </button>
  );
}
