import type { ReactNode } from 'react';
import { create } from 'zustand';
import { describeTerms, type DeviceList, type ProviderOffer } from '../../shared/devices.ts';
import { call } from '../host/bridge.ts';
import { runTask, type TaskState } from '../host/task.ts';
import { OnceButton } from '../parts/button.tsx';
import { Option } from '../parts/layout.tsx';
import { ErrorNotice, TaskReport } from '../parts/task-report.tsx';
import { shortProvider } from '../parts/words.ts';

/** By the provider's name. An installation outlasts the screen that began it. */
const useChanges = create<Partial<Record<string, TaskState>>>(() => ({}));

function change(command: 'provider_install' | 'provider_remove', name: string): void {
  void runTask(
    (options) => call(command, { name }, options),
    (state) => useChanges.setState({ [name]: state }),
  );
}

function helpOf({ installed, package: own }: ProviderOffer): string {
  if (!own)
    return 'Lets stages run on this PC’s NPU or GPU. Windows fetches it from its own catalog.';
  const use = own.brings
    ? 'Has Windows fetch the provider for an AMD NPU. It may send usage data to Microsoft.'
    : 'Lets stages run on this PC’s NPU or GPU.';
  if (installed) return `${use} ${own.fetched ? '' : 'It came with Stagecoach.'}`;
  return `${use} ${own.fetched ? 'An older version is in use.' : ''} ${describeTerms(own)}`;
}

export function ProviderOffers({ offers }: { offers: readonly ProviderOffer[] }): ReactNode {
  const changes = useChanges();
  return offers.map((offer) => {
    const { name, version, installed, package: own } = offer;
    const state = changes[name] ?? { phase: 'idle' };
    const isBusy = state.phase === 'running';
    const short = own?.title ?? shortProvider(name);
    const title = `${short}${own ? '' : ' provider'} ${version ?? ''}`;
    return (
      <Option key={name} title={title} help={helpOf(offer)}>
        {own?.fetched && !isBusy && (
          <OnceButton className="quiet small" onClick={() => change('provider_remove', name)}>
            Remove
          </OnceButton>
        )}
        {installed ? (
          <span className="dot good">Installed</span>
        ) : (
          <button
            aria-label={`Install ${short}`}
            disabled={isBusy}
            onClick={() => change('provider_install', name)}
          >
            Install
          </button>
        )}
        {state.phase !== 'idle' && (
          <div className="whole">
            <TaskReport state={state} doing={installed ? 'Removing' : 'Installing'} />
          </div>
        )}
      </Option>
    );
  });
}

/** Says which build to take, on a PC that only emulates this one. */
export function WrongBuild({ hardware }: { hardware: DeviceList | null }): ReactNode {
  const problem = hardware?.problems.find(({ code }) => code === 'wrong_build');
  return problem && <ErrorNotice headline="This PC needs the arm64 Stagecoach" error={problem} />;
}
