import { useEffect, useState, type ReactNode } from 'react';
import { MEMORY_SETTINGS, type SettingKey } from '../../shared/settings.ts';
import type { Status } from '../../shared/status.ts';
import { ignore } from '../../shared/waiting.ts';
import { call } from '../host/bridge.ts';
import { useConnection } from '../host/connection.ts';
import { LimitControl } from '../memory/limit-control.tsx';
import { HubToken, TOKEN_LABEL } from '../models/hub-token.tsx';
import { Card, Screen } from '../parts/layout.tsx';
import { showShortcuts } from '../shortcuts.tsx';
import { FIELDS, SECTIONS } from './fields.ts';
import { SettingRow } from './setting-row.tsx';
import './settings.css';

export function SettingsScreen({ status }: { status: Status }): ReactNode {
  const [search, setSearch] = useState('');
  const settings = { ...status.settings, api_key: useApiKey() };
  const found = Object.entries(SECTIONS).flatMap(([section, fields]) => {
    const keys = (Object.keys(fields) as SettingKey[]).filter((key) => {
      const { label, help } = FIELDS[key];
      return `${key} ${section} ${label} ${help}`
        .toLowerCase()
        .includes(search.trim().toLowerCase());
    });
    return keys.length > 0 ? { section, keys } : [];
  });
  const showsToken = `downloads ${TOKEN_LABEL} hub hf_token gated`
    .toLowerCase()
    .includes(search.trim().toLowerCase());
  const rowOf = (key: SettingKey): ReactNode => {
    const limitKey = MEMORY_SETTINGS.find((candidate) => candidate === key);
    if (!limitKey)
      return (
        <SettingRow
          key={key}
          name={key}
          settings={settings}
          hardware={status.hardware}
          waitsFor={status.pending_settings[key]}
        />
      );
    return (
      <div key={key} data-setting={key}>
        <LimitControl limitKey={limitKey} status={status} />
      </div>
    );
  };
  return (
    <div className="settings">
      <Screen
        title="Settings"
        lead={`Stagecoach ${status.version} · changes are saved as you make them`}
        actions={
          <>
            <input
              type="search"
              aria-label="Find a setting"
              placeholder="Find a setting"
              value={search}
              onChange={({ target }) => setSearch(target.value)}
            />
            <button onClick={showShortcuts}>Shortcuts</button>
          </>
        }
      >
        {found.length === 0 && !showsToken && (
          <p className="card muted">No setting has “{search}” in its name or help.</p>
        )}
        {found.map(({ section, keys }) => (
          <Card key={section} title={section}>
            {section === 'Programs' && (
              <p className="muted">
                These name code to run, so no window can change them. Use their commands in a
                terminal on this PC.
              </p>
            )}
            <div className="options">{keys.map(rowOf)}</div>
          </Card>
        ))}
        {showsToken && (
          <Card title="Downloads">
            <div className="options">
              <HubToken />
            </div>
          </Card>
        )}
      </Screen>
    </div>
  );
}

/** The stored key, which the status leaves out. It is read again whenever a status arrives. */
function useApiKey(): string | null {
  const [key, setKey] = useState<string | null>(null);
  const connection = useConnection();
  useEffect(() => {
    let isLatest = true;
    call('config_get', {}).then((settings) => {
      if (isLatest) setKey(settings.api_key);
    }, ignore);
    return () => {
      isLatest = false;
    };
  }, [connection]);
  return key;
}
