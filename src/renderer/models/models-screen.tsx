import { useRef, type ReactNode } from 'react';
import { generatesText, type ModelSummary, type Status } from '../../shared/status.ts';
import { BatchList } from '../batches/batch-list.tsx';
import { goTo, usePlace } from '../navigation.ts';
import { SharedModels } from '../network/shared-models.tsx';
import { useDropTarget } from '../parts/drop.tsx';
import { Icon } from '../parts/icon.tsx';
import { Card, Screen } from '../parts/layout.tsx';
import { dropTargetOf } from '../tasks/give.ts';
import { iconOf } from '../tasks/names.ts';
import { withAdaptersAfterBases } from './adapter-cards.tsx';
import { AddModel } from './add-model.tsx';
import { Catalogue, Starter } from './catalogue.tsx';
import { Discovered } from './discovered.tsx';
import { AddedList, ImportList } from './import-list.tsx';
import { addSample } from './imports.ts';
import { LoadState, ModelFacts, ModelPage, routeOf } from './model-page.tsx';
import { TaskModels } from './task-models.tsx';

function ModelRow({ model, status }: { model: ModelSummary; status: Status }): ReactNode {
  const row = useRef<HTMLButtonElement>(null);
  useDropTarget(model.tasks.length > 0 ? dropTargetOf(model) : undefined, row);
  return (
    <button ref={row} onClick={() => goTo({ screen: 'models', model: model.name })}>
      <Icon name={iconOf(model.tasks)} />
      <span className="grow">
        <strong className="clipped">{model.name}</strong> <ModelFacts model={model} />
      </span>
      <LoadState route={routeOf(model, status)} />
      <Icon name="next" />
    </button>
  );
}

function Library({ status }: { status: Status }): ReactNode {
  const { models } = status;
  return (
    <Card title="On this PC">
      {models.length === 0 ? (
        <div className="row">
          <p className="grow muted">No models yet. The sample finds the edges in a picture.</p>
          <button onClick={addSample}>Add the sample</button>
        </div>
      ) : (
        <div className="model-list">
          {withAdaptersAfterBases(models).map((model) => (
            <ModelRow key={model.name} model={model} status={status} />
          ))}
        </div>
      )}
      {!models.some(generatesText) && (
        <>
          <hr />
          <div className="row wrap">
            <Starter status={status} />
          </div>
        </>
      )}
    </Card>
  );
}

export function ModelsScreen({ status }: { status: Status }): ReactNode {
  const openName = usePlace(({ model }) => model);
  const open = status.models.find(({ name }) => name === openName);
  if (open) return <ModelPage key={open.id} model={open} status={status} />;
  return (
    <Screen title="Models" lead="For chat, texts, pictures and sound">
      <ImportList />
      <AddedList models={status.models} />
      <AddModel />
      <Library status={status} />
      <BatchList status={status} />
      <Discovered status={status} />
      <SharedModels status={status} />
      <Catalogue status={status} />
      <TaskModels status={status} />
    </Screen>
  );
}
