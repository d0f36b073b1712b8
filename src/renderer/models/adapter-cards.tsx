// What the pages of an adapter and of its base show of each other.
import type { ReactNode } from 'react';
import { formatSize } from '../../shared/sizes.ts';
import type { ModelSummary, Status } from '../../shared/status.ts';
import { goTo } from '../navigation.ts';
import { Icon } from '../parts/icon.tsx';
import { Card } from '../parts/layout.tsx';

interface BaseCardProperties {
  readonly adapter: ModelSummary;
  readonly base: NonNullable<ModelSummary['base']>;
  readonly status: Status;
}

export function withAdaptersAfterBases(models: readonly ModelSummary[]): ModelSummary[] {
  const baseOf = (model: ModelSummary): ModelSummary | undefined =>
    models.find(({ id }) => id === model.base?.id);
  return models
    .filter((model) => !baseOf(model))
    .flatMap((base) => [base, ...models.filter((model) => baseOf(model) === base)]);
}

function ModelLink({ model }: { model: ModelSummary }): ReactNode {
  return (
    <button onClick={() => goTo({ screen: 'models', model: model.name })}>
      <Icon name="chat" />
      <span className="grow">
        <strong className="clipped">{model.name}</strong>{' '}
        <span className="muted">{formatSize(model.bytes)}</span>
      </span>
      <Icon name="next" />
    </button>
  );
}

export function BaseCard({ adapter, base, status }: BaseCardProperties): ReactNode {
  const stored = status.models.find(({ id }) => id === base.id);
  return (
    <Card title="Base">
      {stored && (
        <div className="model-list">
          <ModelLink model={stored} />
        </div>
      )}
      <p className="muted">
        {base.name === null
          ? 'Its base is neither on this PC nor shared by a member that is online, so it can’t run. Add that model again.'
          : `It runs on the stages of ${base.name}, and shares their memory. Adapters run only on the CPU.`}
      </p>
      {base.private && !adapter.private && (
        <p className="muted">
          The base is private, so only members that have that model too can use this adapter.
        </p>
      )}
    </Card>
  );
}

export function AdapterList({ adapters }: { adapters: readonly ModelSummary[] }): ReactNode {
  if (adapters.length === 0) return null;
  return (
    <Card title="Adapters">
      <div className="model-list">
        {adapters.map((adapter) => (
          <ModelLink key={adapter.name} model={adapter} />
        ))}
      </div>
    </Card>
  );
}
