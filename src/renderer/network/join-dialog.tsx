import { useState, type ReactNode } from 'react';
import { create } from 'zustand';
import type { Status } from '../../shared/status.ts';
import { ProviderOffers } from '../devices/providers.tsx';
import { call } from '../host/bridge.ts';
import { useTask } from '../host/task.ts';
import { goTo } from '../navigation.ts';
import { Dialog } from '../parts/dialog.tsx';
import { Form, Segmented, Switch } from '../parts/inputs.tsx';
import { Option } from '../parts/layout.tsx';
import { ProgressLine, TaskReport } from '../parts/task-report.tsx';
import { FIELDS, valueOfText } from '../settings/fields.ts';
import './network.css';

/** If this is undefined, the owner founds a network. An empty invite is yet to be typed. */
interface Request {
  readonly invite?: string;
}

const useJoining = create<{ request?: Request }>(() => ({}));

export function askToJoin(invite = ''): void {
  useJoining.setState({ request: { invite } });
}

export function askToCreate(): void {
  useJoining.setState({ request: {} });
}

const close = (): void => useJoining.setState({ request: undefined });

const REACHES = { lan: 'This building', internet: 'Anywhere' };

function Joining({ request, status }: { request: Request; status: Status }): ReactNode {
  const { settings, hardware } = status;
  const { state, isRunning, start } = useTask();
  const [invite, setInvite] = useState(request.invite);
  const [reach, setReach] = useState<keyof typeof REACHES>(
    settings.discovery === 'internet' ? 'internet' : 'lan',
  );
  const [habits, setHabits] = useState({
    start_at_login: settings.start_at_login,
    keep_awake: settings.keep_awake,
  });
  const [caps, setCaps] = useState({
    lend_disk: settings.lend_disk,
    lend_upload: settings.lend_upload ?? '',
  });
  // While an invite is tried the host counts as a member, so this is not read again.
  const [isMember] = useState(status.network !== null);
  const isReady = !isRunning && !isMember && invite?.trim() !== '';
  const enter = (): void => {
    if (!isReady) return;
    start(async (options) => {
      const chosen = {
        ...habits,
        lend_disk: valueOfText('lend_disk', caps.lend_disk),
        lend_upload: valueOfText('lend_upload', caps.lend_upload),
      };
      for (const [key, value] of Object.entries(chosen)) {
        if (value !== settings[key as keyof typeof chosen])
          await call('config_set', { key, value });
      }
      await (invite === undefined
        ? call('network_create', { discovery: reach }, options)
        : call('network_join', { invite }, options));
      goTo({ screen: 'network' });
      close();
    });
  };
  const leave = (): void => {
    if (state.phase === 'running') state.cancel();
    close();
  };
  const verb = invite === undefined ? 'Create' : 'Join';
  const actions = (
    <>
      <div className="grow">
        {isRunning && <ProgressLine progress={{ text: 'Looking for the other PCs' }} />}
      </div>
      <button onClick={leave}>Not now</button>
      <button className="primary" disabled={!isReady} onClick={enter}>
        {verb}
      </button>
    </>
  );
  return (
    <Dialog title={`${verb} a network`} isWide actions={actions} onClose={leave}>
      {isMember && (
        <p className="notice bad" role="alert">
          This PC is already in a network. To join another, first leave it under Network.
        </p>
      )}
      {invite !== undefined && (
        <Form className="row" onSubmit={enter}>
          <input
            className="grow code"
            aria-label="Invite to join with"
            placeholder="Paste an invite: stagecoach://join/…"
            spellCheck={false}
            // An invite that came from a link must not be one stray Enter from being accepted.
            data-autofocus={request.invite === '' || undefined}
            value={invite}
            onChange={({ target }) => setInvite(target.value)}
          />
        </Form>
      )}
      {invite === undefined && (
        <Option
          title="Where are the PCs?"
          help={
            reach === 'lan'
              ? 'They find each other on your local network, also without the internet.'
              : `They find each other through ${settings.bootstrap.length > 0 ? 'your rendezvous' : 'public nodes'}, which see their addresses, but not your data.`
          }
        >
          <Segmented
            label="Where the PCs are"
            options={REACHES}
            value={reach}
            onChange={setReach}
          />
        </Option>
      )}
      <TaskReport state={state} />
      <WhatPeersSee />
      <div className="offers">
        {(['start_at_login', 'keep_awake'] as const).map((key) => (
          <Option key={key} title={FIELDS[key].label} help={FIELDS[key].help}>
            <Switch
              label={FIELDS[key].label}
              isOn={habits[key]}
              onChange={(isOn) => setHabits({ ...habits, [key]: isOn })}
            />
          </Option>
        ))}
        {(['lend_disk', 'lend_upload'] as const).map((key) => (
          <Option key={key} title={FIELDS[key].label} help={FIELDS[key].help}>
            <input
              aria-label={FIELDS[key].label}
              placeholder={FIELDS[key].placeholder}
              value={caps[key]}
              onChange={({ target }) => setCaps({ ...caps, [key]: target.value })}
            />
          </Option>
        ))}
      </div>
      {hardware && hardware.offers.length > 0 && <ProviderOffers offers={hardware.offers} />}
      {hardware?.offers.length === 0 && (
        <p className="small muted">There is no NPU provider to install for this PC.</p>
      )}
    </Dialog>
  );
}

/** Every way into a network leads through this, so that nobody enters one without reading it. */
export function JoinDialog({ status }: { status: Status }): ReactNode {
  const { request } = useJoining();
  return request && <Joining key={request.invite} request={request} status={status} />;
}

export function WhatPeersSee(): ReactNode {
  return (
    <section className="notice stack tight" aria-label="What peers can see">
      <h3>Share a network only with people you trust</h3>
      <ul>
        <li>Peers see this PC’s name, address, devices, and when it is free to lend.</li>
        <li>They can fetch your shared models. Private models stay on this PC.</li>
        <li>A determined peer can turn what it computes for a chat back into your text.</li>
        <li>A peer sees the inputs of any other graph that it runs for you.</li>
      </ul>
    </section>
  );
}
