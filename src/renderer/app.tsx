import { useEffect, useLayoutEffect, useRef, type ReactNode } from 'react';
import type { ErrorBody } from '../shared/errors.ts';
import { formatSize } from '../shared/sizes.ts';
import type { Notice, Status } from '../shared/status.ts';
import { useStarts } from './batches/starts.ts';
import { ChatScreen } from './chat/chat-screen.tsx';
import { ConnectScreen } from './connect/connect-screen.tsx';
import { DevicesScreen, findDevices } from './devices/devices-screen.tsx';
import { Guide } from './guide/guide.tsx';
import { call, desktop, ownerToken } from './host/bridge.ts';
import { useConnection } from './host/connection.ts';
import { useWarningBeforeLeaving } from './host/leaving.ts';
import { useTask } from './host/task.ts';
import { MemoryScreen } from './memory/memory-screen.tsx';
import { addPaths } from './models/add-files.ts';
import { ModelDropZone } from './models/add-model.tsx';
import { useImports } from './models/imports.ts';
import { ModelsScreen } from './models/models-screen.tsx';
import { goTo, SCREEN_LINKS, usePlace, type Screen } from './navigation.ts';
import { askToJoin, JoinDialog } from './network/join-dialog.tsx';
import { NetworkScreen } from './network/network-screen.tsx';
import { OverviewScreen } from './overview/overview-screen.tsx';
import { Bar } from './parts/figures.tsx';
import { Icon } from './parts/icon.tsx';
import { Boundary } from './parts/layout.tsx';
import { ErrorNotice } from './parts/task-report.tsx';
import { SettingsScreen } from './settings/settings-screen.tsx';
import { Shortcuts } from './shortcuts.tsx';
import { useIsRunningTask } from './tasks/runs.ts';

const SCREENS: Record<Screen, (properties: { status: Status }) => ReactNode> = {
  overview: OverviewScreen,
  chat: ChatScreen,
  models: ModelsScreen,
  memory: MemoryScreen,
  devices: DevicesScreen,
  network: NetworkScreen,
  settings: SettingsScreen,
  connect: ConnectScreen,
};

/** The screen takes the focus as it appears, so that Tab and Page Down go on from there. */
function Main({ children }: { children: ReactNode }): ReactNode {
  const main = useRef<HTMLElement>(null);
  useEffect(() => {
    if (!main.current?.contains(document.activeElement)) main.current?.focus();
  }, []);
  const showFailure = (message: string): ReactNode => (
    <div className="screen">
      <h1>This screen can’t be shown</h1>
      <ErrorNotice
        error={{ code: 'internal_error', message, remedy: 'Open another, and report this.' }}
      />
    </div>
  );
  return (
    <main ref={main} tabIndex={-1}>
      <Boundary fallback={showFailure}>{children}</Boundary>
    </main>
  );
}

function Connected({ status }: { status: Status }): ReactNode {
  const { screen, model } = usePlace();
  const { theme, first_start: isFirstStart } = status.settings;
  useLayoutEffect(() => {
    document.documentElement.dataset.theme = theme;
  }, [theme]);
  useEffect(() => findDevices(), []);
  useEffect(
    () =>
      desktop?.onOpen((request) => {
        if (request.type === 'invite') askToJoin(request.invite);
        else {
          goTo({ screen: 'models' });
          addPaths(request.paths);
        }
      }),
    [],
  );
  const Current = SCREENS[screen];
  return (
    <div className={isFirstStart ? 'app whole' : 'app'}>
      <Notices notices={status.notices} />
      {isFirstStart ? (
        <Main>
          <Guide status={status} />
        </Main>
      ) : (
        <>
          <Sidebar status={status} />
          <Main key={`${screen}/${model ?? ''}`}>
            <Current status={status} />
          </Main>
          <Shortcuts />
        </>
      )}
      <JoinDialog status={status} />
      <ModelDropZone />
    </div>
  );
}

export function App(): ReactNode {
  const connection = useConnection();
  if (connection.state === 'connecting') return null;
  if (connection.state === 'failed') return <Disconnected error={connection.error} />;
  return <Connected status={connection.status} />;
}

function Disconnected({ error }: { error: ErrorBody }): ReactNode {
  return (
    <main className="empty whole-window">
      <Icon name="wheel" />
      {error.code === 'unauthorized' ? (
        <>
          <h1>
            {ownerToken ? 'This token is not the owner’s' : 'This page needs the owner’s token'}
          </h1>
          <p>
            Open the whole address that <code>stagecoach serve</code> prints after “UI”. It ends in{' '}
            <code>#token=…</code>
          </p>
        </>
      ) : (
        <>
          <h1>Stagecoach is not answering</h1>
          <ErrorNotice error={error} />
          <p>This page reconnects by itself as soon as the host is back.</p>
        </>
      )}
    </main>
  );
}

/** The host's notices, above every screen until the owner dismisses them. */
function Notices({ notices }: { notices: readonly Notice[] }): ReactNode {
  const { start } = useTask();
  if (notices.length === 0) return null;
  return (
    <section className="notices" aria-label="Notices">
      {notices.map(({ id, text }) => (
        <div key={id} className="notice" role="status">
          <p>{text}</p>
          <button
            type="button"
            onClick={({ detail: clicks }) => {
              // The second click of a double click would hit the notice that has moved up.
              if (clicks < 2) start(() => call('notice_dismiss', { id }));
            }}
          >
            Dismiss
          </button>
        </div>
      ))}
    </section>
  );
}

function Sidebar({ status }: { status: Status }): ReactNode {
  const current = usePlace(({ screen }) => screen);
  const isImporting = useImports(({ tasks }) =>
    [...tasks.values()].some(({ phase }) => phase === 'running'),
  );
  const isStarting = useStarts(({ starts }) =>
    starts.some(({ state }) => state.phase !== 'failed'),
  );
  const isAtWork = useIsRunningTask() || isStarting;
  useWarningBeforeLeaving(isAtWork);
  const isBusy: Partial<Record<Screen, boolean>> = {
    chat: status.chats.answering > 0,
    models: isImporting || isAtWork || status.batches.some(({ state }) => state === 'running'),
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
