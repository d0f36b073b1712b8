import type { ReactNode } from 'react';
import { create } from 'zustand';
import type { ProviderOffer } from '../../shared/devices.ts';
import { call } from '../host/bridge.ts';
import { runTask, type TaskState } from '../host/task.ts';
import { TaskReport } from '../parts/task-report.tsx';
import { shortProvider } from '../parts/words.ts';

/** By the provider's name. An installation outlasts the screen that began it. */
const useInstalls = create<Partial<Record<string, TaskState>>>(() => ({}));

function install(name: string): void {
  void runTask(
    (options) => call('provider_install', { name }, options),
    (state) => useInstalls.setState({ [name]: state }),
  );
}

export function ProviderOffers({ offers }: { offers: readonly ProviderOffer[] }): ReactNode {
  const installs = useInstalls();
  return offers.map(({ name, version, installed }) => {
    const state = installs[name] ?? { phase: 'idle' };
    const short = shortProvider(name);
    return (
      <div key={name} className="option">
        <div className="about">
          <h3>
            {short} provider {version}
          </h3>
          <p>Lets stages run on this PC’s NPU or GPU. Windows fetches it from its own catalog.</p>
        </div>
        {installed ? (
          <span className="dot good">Installed</span>
        ) : (
          <button
            aria-label={`Install ${short}`}
            disabled={state.phase === 'running'}
            onClick={() => install(name)}
          >
            Install
          </button>
        )}
        {state.phase !== 'idle' && (
          <div className="whole">
            <TaskReport state={state} doing="Installing" />
          </div>
        )}
      </div>
    );
  });
}
