import type { ReactNode } from 'react';
import { Card } from '../parts/card.tsx';
import { TaskReport } from '../parts/task-report.tsx';
import { SAMPLE, setImportState, useImports } from './imports.ts';
import { ImportPrivacy } from './privacy.tsx';
import { ProposalEditor } from './proposal.tsx';

export function ImportList(): ReactNode {
  const { tasks, proposals } = useImports();
  const editors = [...proposals].map(([subject, proposal]) => (
    <ProposalEditor key={subject} subject={subject} proposal={proposal} />
  ));
  const reports = [...tasks].map(([subject, state]) => {
    const name = subject.split(/[\\/]/).findLast((part) => part !== '') ?? subject;
    const hasFailed = state.phase === 'failed';
    const dismiss = (): void => setImportState(subject, { phase: 'idle' });
    return (
      <Card
        key={subject}
        title={hasFailed ? `${name} was not added` : `Adding ${name}`}
        actions={
          hasFailed ? (
            <button onClick={dismiss}>Dismiss</button>
          ) : (
            subject !== SAMPLE && <ImportPrivacy />
          )
        }
      >
        <TaskReport state={state} doing="Reading" />
      </Card>
    );
  });
  return (
    <>
      {reports}
      {editors}
    </>
  );
}
