import type { ReactNode } from 'react';
import type { Status } from '../../shared/status.ts';
import { goTo, usePlace } from '../navigation.ts';
import { Card } from '../parts/card.tsx';
import { Icon } from '../parts/icon.tsx';
import { AddModel } from './add-model.tsx';
import { Catalogue } from './catalogue.tsx';
import { ImportList } from './import-list.tsx';
import { addSample } from './imports.ts';
import { LoadState, ModelFacts, routeOf } from './model-facts.tsx';
import { ModelPage } from './model-page.tsx';
import { StarterOffer } from './starter.tsx';

export function ModelsScreen({ status }: { status: Status }): ReactNode {
  const openName = usePlace(({ model }) => model);
  const { models } = status;
  const open = models.find(({ name }) => name === openName);
  if (open) return <ModelPage key={open.id} model={open} status={status} />;
  return (
    <div className="screen">
      <h1>Models</h1>
      <ImportList />
      <AddModel />
      <StarterOffer status={status} lead="Not sure where to start?" />
      <Card
        title="On this PC"
        actions={models.length === 0 && <button onClick={addSample}>Add the sample</button>}
      >
        {models.length === 0 && (
          <p className="muted">No models yet. The sample finds the edges in a picture.</p>
        )}
        <div className="model-list">
          {models.map((model) => (
            <button key={model.name} onClick={() => goTo({ screen: 'models', model: model.name })}>
              <Icon name={model.kind === 'language' ? 'chat' : 'models'} />
              <span className="grow">
                <strong>{model.name}</strong>
                <ModelFacts model={model} />
              </span>
              <LoadState route={routeOf(model, status)} />
            </button>
          ))}
        </div>
      </Card>
      <Catalogue status={status} />
    </div>
  );
}
