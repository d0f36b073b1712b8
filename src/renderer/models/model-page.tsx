import { Fragment, useId, useState, type ReactNode } from 'react';
import { describeTarget } from '../../shared/precompiled.ts';
import { formatSize } from '../../shared/sizes.ts';
import {
  generatesText,
  type ModelSummary,
  type RouteStatus,
  type Status,
  type StageStatus,
} from '../../shared/status.ts';
import { BatchList } from '../batches/batch-list.tsx';
import { startNewChat, useChat } from '../chat/conversation.ts';
import { call } from '../host/bridge.ts';
import { refreshStatus } from '../host/connection.ts';
import { useTask } from '../host/task.ts';
import { goTo } from '../navigation.ts';
import { ConfirmButton, Dialog } from '../parts/dialog.tsx';
import { IconButton } from '../parts/icon.tsx';
import { Form, Switch } from '../parts/inputs.tsx';
import { Card } from '../parts/layout.tsx';
import { ProgressLine, TaskReport } from '../parts/task-report.tsx';
import { counted } from '../parts/words.ts';
import { Compiles } from '../stages/compiles.tsx';
import { PinList } from '../stages/pins.tsx';
import { Refusals, StageDialog } from '../stages/stage-dialog.tsx';
import { StageGraph } from '../stages/stage-graph.tsx';
import { ROLES } from '../stages/stage-table.tsx';
import { describeTasks } from '../tasks/names.ts';
import { Trial } from '../trial/trial.tsx';
import { AdapterList, BaseCard } from './adapter-cards.tsx';
import { AddedList, PrivacyChoice } from './import-list.tsx';
import { QuantizeCard } from './quantize-card.tsx';

function Options({ model, isLoaded }: { model: ModelSummary; isLoaded: boolean }): ReactNode {
  const sharing = useTask();
  const keeping = useTask();
  const keep = (isKept: boolean): void =>
    keeping.start((options) =>
      isKept || isLoaded
        ? call('load', { model: model.name, keep: isKept }, options)
        : call('unload', { model: model.name }),
    );
  return (
    <Card title="Options">
      {!model.borrowed && !model.stays_here && (
        <PrivacyChoice
          isPrivate={model.private}
          onChange={(isPrivate) =>
            sharing.start(() => call('share', { model: model.name, private: isPrivate }))
          }
        />
      )}
      <TaskReport state={sharing.state} />
      <label className="row">
        <Switch label="Keep loaded" isOn={model.kept} onChange={keep} />
        <span>
          Keep loaded <span className="small muted">while it is unused, and after a restart.</span>
        </span>
      </label>
      <TaskReport state={keeping.state} />
    </Card>
  );
}

export function ModelPage({ model, status }: { model: ModelSummary; status: Status }): ReactNode {
  const loading = useTask();
  const removing = useTask();
  const [openStage, setOpenStage] = useState<{ name: string; isPrefill: boolean }>();
  const route = routeOf(model, status);
  const stages = route?.stages ?? [];
  const stagesFor = (isPrefill: boolean): StageStatus[] =>
    stages.filter(({ role }) => (role === 'prefill') === isPrefill);
  const isSplit = stagesFor(true).length > 0;
  const isGraph = model.kind === 'graph' || model.kind === 'stage_graph';
  const isQuantizable = isGraph && !model.qdq && !model.borrowed;
  const named = { model: model.name };
  const adapters = status.models.filter(({ base }) => base?.id === model.id);
  const hasOtherName = status.models.some(({ id, name }) => id === model.id && name !== model.name);
  const going = hasOtherName ? [] : adapters.map(({ name }) => name);
  const remove = (): void =>
    removing.start(() =>
      call('remove', { ...named, with_adapters: going.length > 0 }).then(showList),
    );
  const showList = (): void => goTo({ screen: 'models' });
  const load = (): void => loading.start((options) => call('load', named, options));
  const unload = (): void => loading.start(() => call('unload', named));
  const openChat = (): void => {
    startNewChat();
    useChat.setState(named);
  };
  // What a model is for comes first. A chat model's is on another screen, and a bare graph's is unknown.
  const work = (
    <>
      <Trial model={model} />
      <BatchList model={model} status={status} />
    </>
  );
  return (
    <div className="screen">
      <header className="row wrap">
        <IconButton icon="back" label="All models" onClick={showList} />
        <div className="grow heading">
          <h1>{model.name}</h1>
          <ModelFacts model={model} />
        </div>
        <LoadState route={route} />
        <button
          aria-disabled={loading.isRunning}
          onClick={loading.isRunning ? undefined : route ? unload : load}
        >
          {route ? 'Unload' : 'Load'}
        </button>
        <RenameButton name={model.name} />
        <ConfirmButton
          label="Remove"
          question={`Remove ${model.name}${going.length > 0 ? ` and ${counted(going.length, 'adapter')}` : ''}?`}
          consequence={
            (going.length > 0
              ? `Its adapters can’t run without it, and go too: ${going.join(', ')}. `
              : '') +
            (model.borrowed
              ? 'What was fetched of it is deleted. It can be used again while a member shares it.'
              : 'Stagecoach’s copy is deleted. The files that you added it from are not touched.')
          }
          onConfirm={remove}
        />
        {generatesText(model) && (
          <button className="primary" onClick={openChat}>
            Chat with it
          </button>
        )}
      </header>
      <AddedList models={[model]} />
      <TaskReport state={loading.state} doing="Working" />
      {!loading.isRunning && route?.progress && generatesText(model) && (
        <ProgressLine progress={route.progress} />
      )}
      <Compiles status={status} model={model.name} />
      <TaskReport state={removing.state} />
      {model.task && work}
      {model.base ? (
        <BaseCard adapter={model} base={model.base} status={status} />
      ) : (
        <Card
          title="Stages"
          actions={
            <span className="small muted">
              Select a stage for details, or to pin it to a device
            </span>
          }
        >
          {(isSplit ? [true, false] : [false]).map((isPrefill) => (
            <Fragment key={String(isPrefill)}>
              {isSplit && <h3>{ROLES[isPrefill ? 'prefill' : 'decode']}</h3>}
              <StageGraph
                model={model}
                stages={stagesFor(isPrefill)}
                output={isPrefill ? 'state' : 'output'}
                onOpen={(name) => setOpenStage({ name, isPrefill })}
              />
            </Fragment>
          ))}
          <PinList model={model} />
          <Refusals model={model} stages={stages} />
        </Card>
      )}
      {isQuantizable && <QuantizeCard model={model} />}
      <AdapterList adapters={adapters} />
      {!model.task && work}
      <Options model={model} isLoaded={stages.length > 0} />
      {model.notes.length > 0 && (
        <Card title="Notes from the import">
          {model.notes.map((note, index) => (
            <p key={index} className="muted">
              {note}
            </p>
          ))}
        </Card>
      )}
      {openStage !== undefined && (
        <StageDialog
          name={openStage.name}
          model={model}
          stages={stagesFor(openStage.isPrefill)}
          onClose={() => setOpenStage(undefined)}
          onPinned={() => {
            setOpenStage(undefined);
            if (route) load();
          }}
        />
      )}
    </div>
  );
}

export function routeOf(
  model: Pick<ModelSummary, 'name'> & Partial<Pick<ModelSummary, 'id' | 'kind'>>,
  { routes }: Status,
): RouteStatus | undefined {
  // An adapter counts as loaded only while its base's route has it.
  if (model.kind === 'adapter')
    return routes.find(({ adapters }) => adapters.includes(model.id ?? ''));
  return routes.find((route) => route.model === model.name);
}

function describeKind({ task, stages, layers, base }: ModelSummary): string | undefined {
  if (base) return base.name === null ? 'Adapter without its base' : `Adapter of ${base.name}`;
  if (layers !== null && !task) return `Language model · ${counted(layers, 'layer')}`;
  if (stages.length > 0) return `Stage graph · ${counted(stages.length, 'stage')}`;
  return task ? undefined : 'Graph without a task';
}

export function ModelFacts({ model }: { model: ModelSummary }): ReactNode {
  const facts = [
    describeTasks(model.tasks),
    describeKind(model),
    model.qdq && `Quantised to ${model.qdq.toUpperCase()}`,
    ...(model.compiled_for ?? []).map((target) => `Only for ${describeTarget(target)}`),
    formatSize(model.bytes),
    model.borrowed ? 'From the network' : model.private ? 'Private' : 'Shared',
  ];
  return <span className="muted">{facts.filter(Boolean).join(' · ')}</span>;
}

export function LoadState({ route }: { route: RouteStatus | undefined }): ReactNode {
  if (!route) return <span className="dot muted">Not loaded</span>;
  if (route.state === 'loading') return <span className="dot busy">Loading</span>;
  return <span className="dot good">Loaded</span>;
}

function RenameDialog({ name, onClose }: { name: string; onClose: () => void }): ReactNode {
  const formId = useId();
  const { state, isRunning, start } = useTask();
  const [text, setText] = useState(name);
  const rename = (): void =>
    start(async () => {
      const renamed = await call('rename', { model: name, name: text.trim() });
      if (useChat.getState().model === name) useChat.setState({ model: renamed.name });
      await refreshStatus();
      goTo({ screen: 'models', model: renamed.name });
      onClose();
    });
  const actions = (
    <>
      <button onClick={onClose}>Cancel</button>
      <button className="primary" form={formId} disabled={isRunning || text.trim() === ''}>
        Rename
      </button>
    </>
  );
  return (
    <Dialog title={`Rename ${name}`} onClose={onClose} actions={actions}>
      <Form id={formId} className="stack" onSubmit={rename}>
        <label className="field">
          Name
          <input
            data-autofocus
            value={text}
            spellCheck={false}
            onFocus={({ target }) => target.select()}
            onChange={({ target }) => setText(target.value)}
          />
        </label>
        <p className="small muted">
          Your chats follow. Programs that use the API must ask for the new name.
        </p>
        <TaskReport state={state} />
      </Form>
    </Dialog>
  );
}

function RenameButton({ name }: { name: string }): ReactNode {
  const [isOpen, setOpen] = useState(false);
  return (
    <>
      <button onClick={() => setOpen(true)}>Rename</button>
      {isOpen && <RenameDialog name={name} onClose={() => setOpen(false)} />}
    </>
  );
}
