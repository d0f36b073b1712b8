import type { ReactNode } from 'react';
import type { SharedModel } from '../../shared/network.ts';
import { formatSize } from '../../shared/sizes.ts';
import { generatesText, type Status } from '../../shared/status.ts';
import { startNewChat, useChat } from '../chat/conversation.ts';
import { call } from '../host/bridge.ts';
import { useTask } from '../host/task.ts';
import { goTo } from '../navigation.ts';
import { ConfirmButton } from '../parts/dialog.tsx';
import { Switch } from '../parts/inputs.tsx';
import { Card } from '../parts/layout.tsx';
import { Table, type Column } from '../parts/table.tsx';
import { TaskReport } from '../parts/task-report.tsx';
import { describeTasks } from '../tasks/names.ts';

function describeSize({ bytes, quantization, dtype }: SharedModel): string {
  return [formatSize(bytes), quantization === 'none' ? dtype : quantization]
    .filter(Boolean)
    .join(', ');
}

const TAKEN_BY = {
  own: 'On this PC, the name means a model of your own.',
  borrowed: 'On this PC, the name still means the other model that you have used.',
};

function describeName(
  { name, name_taken_by: takenBy, base, tasks }: SharedModel,
  status: Status,
): ReactNode {
  const known = [...status.models, ...(status.network?.models ?? [])].find(({ id }) => id === base);
  return (
    <>
      <strong>{name}</strong>
      {tasks.length > 0 && <p className="muted small">{describeTasks(tasks)}</p>}
      {base !== undefined && (
        <p className="muted small">
          {known ? `An adapter of ${known.name}` : 'An adapter of a model that nobody shares'}
        </p>
      )}
      {takenBy && <p className="muted small">{TAKEN_BY[takenBy]}</p>}
    </>
  );
}

/** What other members have added. Using one fetches only what this PC runs of it. */
export function SharedModels({ status }: { status: Status }): ReactNode {
  const { state, start } = useTask();
  const models = status.network?.models ?? [];
  const use = (shared: SharedModel): void => {
    const { id, name, name_taken_by: takenBy } = shared;
    const isAmbiguous =
      takenBy !== null || models.some((one) => one.name === name && one.id !== id);
    if (generatesText(shared) && !isAmbiguous) {
      startNewChat();
      useChat.setState({ model: name });
      return;
    }
    start(async (options) => {
      const { model } = await call('load', { model: isAmbiguous ? id : name }, options);
      goTo({ screen: 'models', model });
    });
  };
  const take = ({ id, name }: SharedModel): void =>
    start((options) => call('network_take', { model: name, id }, options));
  const approval: Column<SharedModel> = {
    title: 'Run for peers',
    cell: ({ id, name, approved }) => (
      <Switch
        label={`Run ${name} for peers`}
        isOn={approved}
        onChange={(isOn) => start(() => call('network_approve', { model: id, approved: isOn }))}
      />
    ),
  };
  const columns: Column<SharedModel>[] = [
    { title: 'Model', cell: (model) => describeName(model, status) },
    { title: 'Size', cell: describeSize },
    {
      title: 'Shared by',
      cell: ({ hosts }) => hosts.slice(0, 3).join(', ') + (hosts.length > 3 ? ', …' : ''),
    },
    ...(status.settings.lend_models === 'approved' ? [approval] : []),
    {
      title: 'Use',
      isUntitled: true,
      isNumber: true,
      cell: (model) => (
        <div className="row offer-actions">
          {model.name_taken_by === 'borrowed' && (
            <ConfirmButton
              label="Take this one"
              question={`Let “${model.name}” mean this model?`}
              consequence={`Chats and programs that ask for “${model.name}” then get the model that ${model.hosts[0] ?? 'a member'} shares. What was fetched of the earlier one is deleted.`}
              onConfirm={() => take(model)}
            />
          )}
          <button aria-label={`Use ${model.name}`} onClick={() => use(model)}>
            Use
          </button>
        </div>
      ),
    },
  ];
  return (
    <Card title="Shared by other members">
      <Table
        columns={columns}
        rows={models}
        keyOf={({ id, name }) => id + name}
        whenEmpty="No member that is online shares a model. One that was added from a disk starts private: its owner can share it on its page."
      />
      <TaskReport state={state} doing="Loading" />
    </Card>
  );
}
