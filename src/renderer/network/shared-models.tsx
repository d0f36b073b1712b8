import type { ReactNode } from 'react';
import type { SharedModel } from '../../shared/network.ts';
import { formatSize } from '../../shared/sizes.ts';
import type { Status } from '../../shared/status.ts';
import { startNewChat, useChat } from '../chat/conversation.ts';
import { call } from '../host/bridge.ts';
import { useTask } from '../host/task.ts';
import { goTo } from '../navigation.ts';
import { Card } from '../parts/card.tsx';
import { Switch } from '../parts/choices.tsx';
import { Table, type Column } from '../parts/table.tsx';
import { TaskReport } from '../parts/task-report.tsx';

function describeSize({ bytes, quantization, dtype }: SharedModel): string {
  return [formatSize(bytes), quantization === 'none' ? dtype : quantization]
    .filter(Boolean)
    .join(', ');
}

/** What other members have added. Using one fetches only what this PC runs of it. */
export function SharedModels({ status }: { status: Status }): ReactNode {
  const { state, start } = useTask();
  const models = status.network?.models ?? [];
  if (models.length === 0) return undefined;
  const use = ({ id, name, kind }: SharedModel): void => {
    const isTaken = status.models.some(
      (own) => own.name === name && own.id !== id && !own.borrowed,
    );
    if (kind === 'language' && !isTaken) {
      startNewChat();
      useChat.setState({ model: name });
      return;
    }
    start(async (options) => {
      const { model } = await call('load', { model: isTaken ? id : name }, options);
      goTo({ screen: 'models', model });
    });
  };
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
    { title: 'Model', cell: ({ name }) => <strong>{name}</strong> },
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
        <button aria-label={`Use ${model.name}`} onClick={() => use(model)}>
          Use
        </button>
      ),
    },
  ];
  return (
    <Card title="Shared by other members">
      <Table columns={columns} rows={models} keyOf={({ id, name }) => id + name} whenEmpty="" />
      <TaskReport state={state} doing="Loading" />
    </Card>
  );
}
