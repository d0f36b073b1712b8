import type { ReactNode } from 'react';
import { formatSize } from '../shared/sizes.ts';
import type { Status } from '../shared/status.ts';
import { goTo, usePlace, type Screen } from './navigation.ts';
import { Bar } from './parts/bar.tsx';
import { Icon } from './parts/icon.tsx';

const LINKS: readonly { screen: Screen; label: string }[] = [
  { screen: 'models', label: 'Models' },
  { screen: 'chat', label: 'Chat' },
  { screen: 'memory', label: 'Memory' },
  { screen: 'network', label: 'Network' },
];

export function Sidebar({ status }: { status: Status }): ReactNode {
  const current = usePlace(({ screen }) => screen);
  const { reserved_bytes: reservedBytes, capacity_bytes: limitBytes } = status.memory;
  return (
    <aside className="sidebar">
      <p className="brand">
        <Icon name="wheel" />
        Stagecoach
      </p>
      <nav aria-label="Screens">
        {LINKS.map(({ screen, label }) => (
          <button
            key={screen}
            aria-current={screen === current ? 'page' : undefined}
            onClick={() => goTo({ screen })}
          >
            <Icon name={screen} />
            {label}
          </button>
        ))}
      </nav>
      <div className="stack tight small muted">
        <span>
          {formatSize(reservedBytes)} of {formatSize(limitBytes)} reserved
        </span>
        <Bar label="Memory reserved" value={reservedBytes} total={limitBytes} />
        <span className={status.contributing ? 'dot good' : 'dot'}>
          {status.contributing ? 'Lending' : 'Not lending'}
        </span>
      </div>
    </aside>
  );
}
