import type { ReactNode } from 'react';
import { create } from 'zustand';
import { describeKernels, type CpuKernels, type DeviceInfo } from '../../shared/devices.ts';
import { formatSize } from '../../shared/sizes.ts';
import type { Status } from '../../shared/status.ts';
import { call } from '../host/bridge.ts';
import { runTask, type TaskState } from '../host/task.ts';
import { DeviceBadge, Facts } from '../parts/figures.tsx';
import { Card, Screen } from '../parts/layout.tsx';
import { ErrorNotice, TaskReport } from '../parts/task-report.tsx';
import { shortProvider } from '../parts/words.ts';
import './devices.css';
import { ProviderOffers, WrongBuild } from './providers.tsx';
import { SelfTest } from './self-test.tsx';

/** The state of the search. What it finds arrives in the status. */
export const useDeviceSearch = create<TaskState>(() => ({ phase: 'idle' }));

function DeviceCard({ device, kernels }: { device: DeviceInfo; kernels: CpuKernels }): ReactNode {
  const { own_memory_bytes: ownBytes, plugin } = device;
  const ownMemory = ownBytes === null ? 'Its own' : `${formatSize(ownBytes)} of its own`;
  return (
    <article
      className={`card stack device ${device.type}`}
      aria-label={`${device.name}, ${shortProvider(device.provider)}`}
    >
      <div className="row">
        <DeviceBadge device={device.type} />
        <h2 className="grow">{device.name}</h2>
      </div>
      <Facts
        facts={{
          Vendor: device.vendor || null,
          Provider: `${shortProvider(device.provider)} ${plugin?.version ?? ''}`,
          Kernels: device.ep === 'cpu' && (
            <>
              {describeKernels(kernels.name)}
              {kernels.reason && <p className="small muted">{kernels.reason}</p>}
            </>
          ),
          Memory: device.shared_memory ? 'Shares the PC’s RAM' : ownMemory,
          Adapter: device.adapter_id,
          Driver: device.driver,
          Library: plugin && (
            <p className="clipped" title={plugin.path}>
              {plugin.path.replace(/^.*[\\/]/, '')}
            </p>
          ),
        }}
      />
    </article>
  );
}

export function DevicesScreen({ status: { hardware, models } }: { status: Status }): ReactNode {
  const search = useDeviceSearch();
  const absent = ['gpu', 'npu'].filter((type) =>
    hardware?.devices.every((one) => one.type !== type),
  );
  return (
    <Screen
      title="Devices"
      lead="A GPU or NPU gets a stage only once it has proven its placement and its numbers"
      actions={
        <button disabled={search.phase === 'running'} onClick={() => findDevices(true)}>
          Look again
        </button>
      }
    >
      <WrongBuild hardware={hardware} />
      <TaskReport state={search} doing="Looking for devices" />
      <div className="devices">
        {hardware?.devices.map((device) => (
          <DeviceCard key={device.id} device={device} kernels={hardware.kernels} />
        ))}
        {absent.map((type) => (
          <div key={type} className="card empty absent">
            <h2>No {type.toUpperCase()} found</h2>
            <p className="small">
              {type === 'gpu'
                ? 'If this PC has one, update its driver.'
                : 'If this PC has one, it needs its driver and its vendor’s provider.'}
            </p>
          </div>
        ))}
      </div>
      {hardware?.problems
        .filter(({ code }) => code !== 'wrong_build')
        .map((problem, index) => (
          <ErrorNotice key={index} headline={`${problem.source} gave no device`} error={problem} />
        ))}
      {hardware && hardware.offers.length > 0 && (
        <Card title="Providers for this PC">
          <div className="options">
            <ProviderOffers offers={hardware.offers} />
          </div>
        </Card>
      )}
      <SelfTest models={models} />
    </Screen>
  );
}

export function findDevices(refresh = false): void {
  void runTask(
    (options) => call('devices', { refresh }, options),
    (state) => useDeviceSearch.setState(state, true),
  );
}
