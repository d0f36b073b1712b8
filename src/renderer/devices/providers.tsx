import type { ReactNode } from 'react';
import { describeTerms, type DeviceList, type ProviderOffer } from '../../shared/devices.ts';
import { call } from '../host/bridge.ts';
import { useJob } from '../host/jobs.ts';
import { useTask } from '../host/task.ts';
import { OnceButton } from '../parts/button.tsx';
import { Option } from '../parts/layout.tsx';
import { ErrorNotice, TaskReport } from '../parts/task-report.tsx';
import { shortProvider } from '../parts/words.ts';

function helpOf({ installed, package: own }: ProviderOffer): string {
  if (!own)
    return 'Lets stages run on this PC’s NPU or GPU. Windows fetches it from its own catalog.';
  const use = own.brings
    ? 'Has Windows fetch the provider for an AMD NPU. It may send usage data to Microsoft.'
    : 'Lets stages run on this PC’s NPU or GPU.';
  if (installed) return `${use} ${own.fetched ? '' : 'It came with Stagecoach.'}`;
  return `${use} ${own.fetched ? 'An older version is in use.' : ''} ${describeTerms(own)}`;
}

function Offer({ offer }: { offer: ProviderOffer }): ReactNode {
  const { name, version, installed, package: own } = offer;
  const installation = useJob({ command: 'provider_install', name });
  const removal = useTask();
  const state = removal.state.phase === 'idle' ? installation.state : removal.state;
  const isBusy = state.phase === 'running';
  const short = own?.title ?? shortProvider(name);
  const install = (): void => {
    removal.reset();
    installation.start();
  };
  return (
    <Option title={`${short}${own ? '' : ' provider'} ${version ?? ''}`} help={helpOf(offer)}>
      {own?.fetched && !isBusy && (
        <OnceButton
          className="quiet small"
          onClick={() => removal.start((options) => call('provider_remove', { name }, options))}
        >
          Remove
        </OnceButton>
      )}
      {installed ? (
        <span className="dot good">Installed</span>
      ) : (
        <button aria-label={`Install ${short}`} disabled={isBusy} onClick={install}>
          Install
        </button>
      )}
      {state.phase !== 'idle' && (
        <div className="whole">
          <TaskReport state={state} doing={removal.isRunning ? 'Removing' : 'Installing'} />
        </div>
      )}
    </Option>
  );
}

export function ProviderOffers({ offers }: { offers: readonly ProviderOffer[] }): ReactNode {
  return offers.map((offer) => <Offer key={offer.name} offer={offer} />);
}

/** Says which build to take, on a PC that only emulates this one. */
export function WrongBuild({ hardware }: { hardware: DeviceList | null }): ReactNode {
  const problem = hardware?.problems.find(({ code }) => code === 'wrong_build');
  return problem && <ErrorNotice headline="This PC needs the arm64 Stagecoach" error={problem} />;
}
