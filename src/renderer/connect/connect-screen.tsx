import type { ReactNode } from 'react';
import { create } from 'zustand';
import { uniqueBy } from '../../shared/lists.ts';
import { generatesText, type Status } from '../../shared/status.ts';
import { goTo } from '../navigation.ts';
import { CodeBlock, CopyField } from '../parts/copy.tsx';
import { Card, Screen } from '../parts/layout.tsx';
import { CLIENTS, type Client } from './clients.ts';

/** A coding agent's first prompt has about 10,000 tokens, before any file that it reads. */
const AGENT_CONTEXT = 32_768;

/** The choices outlast a visit to Settings. */
const useChoice = create<{ client: keyof typeof CLIENTS; model?: string }>(() => ({
  client: 'codex',
}));

export function ConnectScreen({ status }: { status: Status }): ReactNode {
  const { url, needs_key: needsKey } = status;
  const key = needsKey ? 'They need this PC’s API key.' : 'They need no key: any text will do.';
  return (
    <Screen title="Connect" lead={`Other programs can use the models of this PC. ${key}`}>
      {url === null ? (
        <p>This host serves no API.</p>
      ) : (
        <>
          <Card title="Addresses">
            <p className="muted">For OpenAI’s chat completions, Responses and embeddings:</p>
            <CopyField label="Address for OpenAI’s clients" text={`${url}/v1`} />
            <p className="muted">For Anthropic’s Messages, and for Ollama’s API:</p>
            <CopyField label="Address for Anthropic’s and Ollama’s clients" text={url} />
          </Card>
          <ClientCard status={status} url={url} />
        </>
      )}
    </Screen>
  );
}

function ClientCard({ status, url }: { status: Status; url: string }): ReactNode {
  const choice = useChoice();
  const all = uniqueBy([...status.models, ...(status.network?.models ?? [])], ({ name }) => name);
  const names = all.filter(generatesText).map(({ name }) => name);
  const model = [choice.model, ...status.routes.map((route) => route.model), ...names].find(
    (name) => name !== undefined && names.includes(name),
  );
  if (model === undefined) {
    return (
      <Card title="Settings for a program">
        <div className="row wrap">
          <p className="grow">They appear here once you have a chat model.</p>
          <button onClick={() => goTo({ screen: 'models' })}>Add a model</button>
        </div>
      </Card>
    );
  }
  const client: Client = CLIENTS[choice.client];
  const context = contextOf(status, model);
  const choices = (
    <>
      <select
        aria-label="Program"
        value={choice.client}
        onChange={({ target }) =>
          useChoice.setState({ client: target.value as keyof typeof CLIENTS })
        }
      >
        {Object.entries(CLIENTS).map(([id, { name }]) => (
          <option key={id} value={id}>
            {name}
          </option>
        ))}
      </select>
      <select
        aria-label="Model"
        value={model}
        onChange={({ target }) => useChoice.setState({ model: target.value })}
      >
        {names.map((name) => (
          <option key={name} value={name}>
            {name}
          </option>
        ))}
      </select>
    </>
  );
  const text = client.text({ url, model, context, needsKey: status.needs_key });
  return (
    <Card title="Settings for a program" actions={choices}>
      {client.isAgent && context !== undefined && context < AGENT_CONTEXT && (
        <div className="notice row" role="status">
          <p className="grow">
            {client.name} needs a context of {AGENT_CONTEXT.toLocaleString('en')} tokens or more,
            and this model has {context.toLocaleString('en')} here. Raise Context in Settings, if
            the model allows it, and then copy this.
          </p>
          <button onClick={() => goTo({ screen: 'settings' })}>Open Settings</button>
        </div>
      )}
      <p>{client.steps}</p>
      <CodeBlock label={client.label} text={text} />
      {client.isUntried && (
        <p className="small muted">Stagecoach has not been run with {client.name} itself.</p>
      )}
    </Card>
  );
}

/** An adapter has its base's context. */
function contextOf({ models }: Status, model: string): number | undefined {
  const own = models.find(({ name }) => name === model);
  return (models.find(({ id }) => id === own?.base?.id) ?? own)?.context;
}
