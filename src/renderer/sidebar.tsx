import type { ReactNode } from 'react';
import { formatSize } from '../shared/sizes.ts';
import type { Status } from '../shared/status.ts';
import { useImports } from './models/imports.ts';
import { goTo, SCREEN_LINKS, usePlace, type Screen } from './navigation.ts';
import { Bar } from './parts/figures.tsx';
import { Icon } from './parts/icon.tsx';

export function Sidebar({ status }: { status: Status }): ReactNode {
  const current = usePlace(({ screen }) => screen);
  const isBusy: Partial<Record<Screen, boolean>> = {
    chat: status.chats.answering > 0,
    models: useImports(({ tasks }) => [...tasks.values()].some(({ phase }) => phase === 'running')),
  };
  const { reserved_bytes: reservedBytes, capacity_bytes: limitBytes } = status.memory;
  return (
    <aside className="sidebar" aria-label="Stagecoach">
      <p className="brand">
        <Icon name="wheel" />
        <span className="wide-only">Stagecoach</span>
      </p>
      <nav aria-label="Screens">
        {SCREEN_LINKS.map(({ screen, label }, index) => (
          <button
            key={screen}
            title={`${label} (Ctrl+${index + 1})`}
            aria-keyshortcuts={`Control+${index + 1}`}
            aria-current={screen === current ? 'page' : undefined}
            onClick={() => goTo({ screen })}
          >
            <Icon name={screen} />
            {label}
            {isBusy[screen] && <span className="spinner" aria-hidden />}
          </button>
        ))}
      </nav>
      <div className="stack tight small muted wide-only">
        <span className={status.contributing ? 'dot good' : 'dot'}>
          {status.contributing ? 'Lending' : 'Not lending'}
        </span>
        <Bar label="Memory reserved" value={reservedBytes} total={limitBytes} />
        <span>
          {formatSize(reservedBytes)} of {formatSize(limitBytes)} reserved
        </span>
      </div>
    </aside>
  );
}
