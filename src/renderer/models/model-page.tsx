import type { ReactNode } from 'react';
import type { ModelSummary, Status } from '../../shared/status.ts';
import { useConversation } from '../chat/conversation.ts';
import { call } from '../host/bridge.ts';
import { useTask } from '../host/task.ts';
import { goTo } from '../navigation.ts';
import { Card } from '../parts/card.tsx';
import { ConfirmButton } from '../parts/confirm-button.tsx';
import { Icon } from '../parts/icon.tsx';
import { TaskReport } from '../parts/task-report.tsx';
import { GraphShape } from '../stages/graph-shape.tsx';
import { StageTable } from '../stages/stage-table.tsx';
import { Trial } from '../trial/trial.tsx';
import { LoadState, ModelFacts, routeOf } from './model-facts.tsx';
import { StarterOffer } from './starter.tsx';

export function ModelPage({ model, status }: { model: ModelSummary; status: Status }): ReactNode {
  const loading = useTask();
  const removing = useTask();
  const route = routeOf(model, status);
  const named = { model: model.name };
  const showList = (): void => goTo({ screen: 'models' });
  const openChat = (): void => {
    useConversation.setState(named);
    goTo({ screen: 'chat' });
  };
  return (
    <div className="screen">
      <header className="row">
        <button className="quiet" aria-label="All models" onClick={showList}>
          <Icon name="back" />
        </button>
        <div className="grow">
          <h1>{model.name}</h1>
          <ModelFacts model={model} />
        </div>
        <LoadState route={route} />
        <button
          disabled={loading.isRunning}
          onClick={() =>
            loading.start((options) => call(route ? 'unload' : 'load', named, options))
          }
        >
          {route ? 'Unload' : 'Load'}
        </button>
        <ConfirmButton
          label="Remove"
          question={`Remove ${model.name}?`}
          consequence="Stagecoach’s copy is deleted. The files that you added it from are not touched."
          onConfirm={() => removing.start(() => call('remove', named).then(showList))}
        />
        {model.kind === 'language' && (
          <button className="primary" onClick={openChat}>
            Chat with it
          </button>
        )}
      </header>
      <TaskReport state={loading.state} doing="Working" />
      <TaskReport state={removing.state} />
      {model.kind !== 'language' && (
        <div className={model.kind === 'stage_graph' ? 'columns wide-first' : undefined}>
          <Trial model={model} />
          {model.kind === 'stage_graph' && (
            <GraphShape model={model} stages={route?.stages ?? []} />
          )}
        </div>
      )}
      <Card title="Stages">
        <StageTable
          stages={route?.stages ?? []}
          whenEmpty="Load or run the model to see where each stage is placed and the memory that it uses."
        />
      </Card>
      {status.models.length === 1 && (
        <StarterOffer status={status} lead="Next, drop in a model or fetch one." />
      )}
      {model.notes.length > 0 && (
        <Card title="Notes from the import">
          {model.notes.map((note, index) => (
            <p key={index} className="muted">
              {note}
            </p>
          ))}
        </Card>
      )}
    </div>
  );
}
