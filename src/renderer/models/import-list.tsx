import type { MouseEvent, ReactNode } from 'react';
import type { ModelSummary } from '../../shared/status.ts';
import type { TaskState } from '../host/task.ts';
import { Card } from '../parts/card.tsx';
import { TaskReport } from '../parts/task-report.tsx';
import {
  changeImport,
  dismissAdded,
  dismissImport,
  SAMPLE,
  useImports,
  type Import,
} from './imports.ts';
import { ModelChoice } from './model-choice.tsx';
import { PrivacyChoice } from './privacy.tsx';
import { ProposalEditor } from './proposal.tsx';

const IF_PUBLIC = 'Shared with your network if its repository is public, and private if not.';

interface Properties {
  readonly importKey: string;
  readonly details: Import;
  readonly state: TaskState;
}

function ImportCard({ importKey, details, state }: Properties): ReactNode {
  const { title, isFromHub, isPrivate, question } = details;
  const privacy = importKey !== SAMPLE && (
    <PrivacyChoice
      isPrivate={isPrivate ?? !isFromHub}
      hint={isFromHub && isPrivate === undefined ? IF_PUBLIC : undefined}
      onChange={(choice) => changeImport(importKey, { isPrivate: choice })}
    />
  );
  const report = <TaskReport state={state} doing="Reading" />;
  if (question?.kind === 'manifest') {
    return (
      <ProposalEditor importKey={importKey} question={question}>
        {report}
        {privacy}
      </ProposalEditor>
    );
  }
  if (question) {
    return (
      <ModelChoice importKey={importKey} title={title} question={question}>
        {privacy}
      </ModelChoice>
    );
  }
  const hasFailed = state.phase === 'failed';
  const dismiss = <button onClick={() => dismissImport(importKey)}>Dismiss</button>;
  return (
    <Card
      title={hasFailed ? `${title} was not added` : `Adding ${title}`}
      actions={hasFailed ? dismiss : privacy}
    >
      {report}
    </Card>
  );
}

/** A click moves the cards, so a double click's second could answer or share another import. */
function ignoreSecondClick(event: MouseEvent): void {
  if (event.detail < 2) return;
  event.preventDefault();
  event.stopPropagation();
}

export function ImportList(): ReactNode {
  const { imports, tasks } = useImports();
  const cards = [...imports].map(([key, details]) => (
    <ImportCard
      key={key}
      importKey={key}
      details={details}
      state={tasks.get(key) ?? { phase: 'idle' }}
    />
  ));
  return (
    <div className="import-list" onClickCapture={ignoreSecondClick}>
      {cards}
    </div>
  );
}

/** What the last imports of these models said beyond what their pages say for good. */
export function AddedList({ models }: { models: readonly ModelSummary[] }): ReactNode {
  const added = useImports((imports) => imports.added);
  return added.map(({ name, id, notes, existed }) => {
    const stored = models.find((model) => model.name === name && model.id === id);
    const news = notes.filter((note) => !stored?.notes.includes(note));
    if (!stored || (news.length === 0 && !existed)) return null;
    return (
      <Card
        key={name}
        title={existed ? `${name} was here already` : `${name} was added`}
        actions={<button onClick={() => dismissAdded(name)}>Dismiss</button>}
      >
        {news.map((note) => (
          <p key={note} className="muted">
            {note}
          </p>
        ))}
      </Card>
    );
  });
}
