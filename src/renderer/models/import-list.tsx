import type { ReactNode } from 'react';
import { Card } from '../parts/card.tsx';
import { TaskReport } from '../parts/task-report.tsx';
import { setImportState, useImports } from './imports.ts';

export function ImportList(): ReactNode {
  const tasks = useImports((imports) => imports.tasks);
  return [...tasks].map(([subject, state]) => {
    const name = subject.split(/[\\/]/).findLast((part) => part !== '') ?? subject;
    const hasFailed = state.phase === 'failed';
    const dismiss = (): void => setImportState(subject, { phase: 'idle' });
    return (
      <Card
        key={subject}
        title={hasFailed ? `${name} was not added` : `Adding ${name}`}
        actions={hasFailed && <button onClick={dismiss}>Dismiss</button>}
      >
        <TaskReport state={state} doing="Reading" />
      </Card>
    );
  });
}
