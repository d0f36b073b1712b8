import { useEffect, type ReactNode } from 'react';
import { create } from 'zustand';
import { uniqueBy } from '../../shared/lists.ts';
import { formatSize } from '../../shared/sizes.ts';
import { generatesText, type Status } from '../../shared/status.ts';
import { FIRST_QUESTIONS } from '../chat/chat-screen.tsx';
import { ask } from '../chat/conversation.ts';
import { useDeviceSearch } from '../devices/devices-screen.tsx';
import { WrongBuild } from '../devices/providers.tsx';
import { call } from '../host/bridge.ts';
import { runTask, useSetting, type TaskState } from '../host/task.ts';
import { LimitControl } from '../memory/limit-control.tsx';
import { DropHint } from '../models/add-model.tsx';
import { Starter } from '../models/catalogue.tsx';
import { DiscoveredHint } from '../models/discovered.tsx';
import { ImportList } from '../models/import-list.tsx';
import { goTo, type Place } from '../navigation.ts';
import { askToCreate, askToJoin } from '../network/join-dialog.tsx';
import { NETWORK_PURPOSE } from '../network/network-screen.tsx';
import { DeviceBadge } from '../parts/figures.tsx';
import { Icon } from '../parts/icon.tsx';
import { Card } from '../parts/layout.tsx';
import { Pixels } from '../parts/pixels.tsx';
import { ProgressLine, TaskReport } from '../parts/task-report.tsx';
import { counted } from '../parts/words.ts';
import { drawLandscape, pixelsOf, pixelsOfGrey, tensorOfPixels } from '../trial/sample.ts';
import './guide.css';

interface SampleRun {
  readonly state: TaskState;
  readonly model?: string;
  readonly before?: ImageData;
  readonly after?: ImageData;
}

const useSampleRun = create<SampleRun>(() => ({ state: { phase: 'idle' } }));

interface Step {
  readonly status: Status;
  /** Ends the guide. */
  readonly leaveFor: (place: Place) => void;
}

function SampleAtWork({ leaveFor }: Pick<Step, 'leaveFor'>): ReactNode {
  const { state, model, before, after } = useSampleRun();
  if (state.phase === 'running') return <ProgressLine progress={{ text: 'Trying a sample' }} />;
  if (!before || !after) return <TaskReport state={state} />;
  return (
    <div className="row sample">
      <Pixels label="The picture that goes in" pixels={before} />
      <Pixels label="The result" pixels={after} />
      <div className="grow small">
        <p className="muted">It works: this PC just found the edges in a picture.</p>
        <button
          className="quiet"
          onClick={() => leaveFor({ screen: 'models', model, isJustAdded: true })}
        >
          See its stages
        </button>
      </div>
    </div>
  );
}

function DevicesStep({ status: { hardware }, leaveFor }: Step): ReactNode {
  const search = useDeviceSearch();
  const devices = uniqueBy(hardware?.devices ?? [], ({ type, name }) => type + name);
  const lacksProvider =
    devices.every(({ type }) => type !== 'npu') &&
    hardware?.offers.some(({ installed }) => !installed);
  return (
    <Card title="Your devices">
      <WrongBuild hardware={hardware} />
      <div className="stack tight grow">
        {devices.map(({ id, type, name }) => (
          <p key={id} className="row">
            <DeviceBadge device={type} />
            <span className="clipped">{name}</span>
          </p>
        ))}
        {hardware && devices.every(({ type }) => type === 'cpu') && (
          <p className="small muted">No GPU or NPU is ready, so models run on the CPU.</p>
        )}
        {lacksProvider && (
          <p>
            <button className="small" onClick={() => leaveFor({ screen: 'devices' })}>
              Install a provider for this PC
            </button>
          </p>
        )}
        {search.phase === 'running' && <ProgressLine progress={{ text: 'Looking for devices' }} />}
        <TaskReport state={search} />
      </div>
      <SampleAtWork leaveFor={leaveFor} />
    </Card>
  );
}

function ModelStep({ status, leaveFor }: Step): ReactNode {
  const { models } = status;
  const sample = useSampleRun();
  const newest = models.toSorted((a, b) => b.added_at.localeCompare(a.added_at));
  const language = newest.find(generatesText)?.name;
  const graph = newest.find((one) => !generatesText(one) && one.name !== sample.model)?.name;
  const [question] = FIRST_QUESTIONS;
  const askFirst = (model: string): void => {
    leaveFor({ screen: 'chat' });
    void ask(model, question);
  };
  const browse = (
    <button className="quiet small" onClick={() => leaveFor({ screen: 'models' })}>
      Browse more models
    </button>
  );
  return (
    <Card title="A model" actions={browse}>
      {language === undefined ? (
        <>
          <div className="row wrap">
            <Starter status={status} />
          </div>
          <DiscoveredHint onShow={() => leaveFor({ screen: 'models' })} />
        </>
      ) : (
        <div className="row wrap">
          <p className="grow dot good clipped heading">{language} is ready</p>
          <button className="primary" onClick={() => askFirst(language)}>
            Ask “{question}”
          </button>
        </div>
      )}
      {graph !== undefined && (
        <div className="row">
          <p className="grow dot good clipped">{graph} is ready</p>
          <button onClick={() => leaveFor({ screen: 'models', model: graph, isJustAdded: true })}>
            Open it
          </button>
        </div>
      )}
      <DropHint />
    </Card>
  );
}

function NetworkStep({ status: { network, peers }, leaveFor }: Step): ReactNode {
  return (
    <Card title="A network">
      <p className="muted grow">
        {NETWORK_PURPOSE}. By default this PC lends only while you are away, and nothing is lent
        until you create or join one.
      </p>
      {network ? (
        <div className="row">
          <p className="grow dot good">In a network with {counted(peers.length, 'other PC')}</p>
          <button onClick={() => leaveFor({ screen: 'network' })}>Invite a PC</button>
        </div>
      ) : (
        <div className="row">
          <button onClick={askToCreate}>Create a network</button>
          <button onClick={() => askToJoin()}>Join a network</button>
        </div>
      )}
    </Card>
  );
}

/** The first start. Its steps are side by side, so that skipping one takes no click. */
export function Guide({ status }: { status: Status }): ReactNode {
  const shown = useSetting('first_start', status.settings.first_start);
  useEffect(() => runSampleOnce(status), [status]);
  const leaveFor = (place: Place): void => {
    goTo(place);
    shown.set(false);
  };
  const step = { status, leaveFor };
  const { capacity_bytes: limitBytes, total_bytes: totalBytes } = status.memory;
  return (
    <div className="screen guide">
      <header className="row">
        <Icon name="wheel" />
        <div className="grow">
          <h1>Welcome to Stagecoach</h1>
          <p className="muted">Skip any step: all of it can be changed later.</p>
        </div>
        <button onClick={() => leaveFor({ screen: 'overview' })}>
          Go to the app
          <Icon name="next" />
        </button>
      </header>
      <TaskReport state={shown.state} />
      <ImportList />
      <div className="columns steps">
        <DevicesStep {...step} />
        <Card title="Memory to share">
          <p className="muted grow">
            Models, yours and your peers’ together, may take up to{' '}
            <strong>{formatSize(limitBytes)}</strong> of this PC’s {formatSize(totalBytes)}. They
            take it only while they are loaded.
          </p>
          <LimitControl limitKey="memory" status={status} />
        </Card>
        <ModelStep {...step} />
        <NetworkStep {...step} />
      </div>
    </div>
  );
}

/** Adds and runs the sample, once for each home: an owner who removes it doesn't get it back. */
function runSampleOnce({ id, models }: Status): void {
  const key = `started:${id}`;
  const isDue = models.length === 0 && localStorage.getItem(key) === null;
  localStorage.setItem(key, 'yes');
  if (!isDue) return;
  void runTask(
    async (options) => {
      const model = await call('add_sample', {}, options);
      const before = pixelsOf(drawLandscape());
      useSampleRun.setState({ model: model.name, before });
      const inputs = [tensorOfPixels(before)];
      const { outputs } = await call('run', { model: model.name, inputs }, options);
      useSampleRun.setState({ after: outputs.map(pixelsOfGrey)[0] });
    },
    (state) => useSampleRun.setState({ state }),
  );
}
