import { useState, type MouseEvent, type ReactNode } from 'react';
import { z } from 'zod';
import { messageOf, type ErrorBody } from '../../shared/errors.ts';
import { HUB_LOGIN } from '../../shared/hub.ts';
import type { ImportChoice } from '../../shared/model-sources.ts';
import type { ModelSummary } from '../../shared/status.ts';
import type { TaskState } from '../host/task.ts';
import { Segmented } from '../parts/inputs.tsx';
import { Card } from '../parts/layout.tsx';
import { ErrorNotice, TaskReport } from '../parts/task-report.tsx';
import { HubToken } from './hub-token.tsx';
import {
  changeImport,
  confirmManifest,
  dismissAdded,
  dismissImport,
  pickModels,
  SAMPLE,
  useImports,
  type Import,
  type Question,
} from './imports.ts';

const CHOICES = { shared: 'Shared', private: 'Private' };

const MEANINGS = {
  shared: 'Shared: members of your network can fetch and run it.',
  private: 'Private: it stays on this PC, and no peer runs it.',
};

interface PrivacyChoiceProperties {
  readonly isPrivate: boolean;
  /** Said in place of what the choice means. */
  readonly hint?: string;
  readonly onChange: (isPrivate: boolean) => void;
}

const graphsSchema = z.object({ stages: z.record(z.string(), z.object({ graph: z.string() })) });

interface ProposalEditorProperties {
  readonly importKey: string;
  readonly question: Question & { kind: 'manifest' };
  readonly children: ReactNode;
}

interface ModelChoiceProperties {
  readonly importKey: string;
  readonly title: string;
  readonly question: Question & { kind: 'choice' };
  readonly children: ReactNode;
}

const IF_PUBLIC = 'Shared with your network if its repository is public, and private if not.';

interface ImportCardProperties {
  readonly importKey: string;
  readonly details: Import;
  readonly state: TaskState;
}

function ImportCard({ importKey, details, state }: ImportCardProperties): ReactNode {
  const { title, isFromHub, isPrivate, question, retry } = details;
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
  const afterFailure = (
    <>
      {hasFailed && state.error.code === 'download_failed' && (
        <button onClick={retry}>Try again</button>
      )}
      <button onClick={() => dismissImport(importKey)}>Dismiss</button>
    </>
  );
  return (
    <Card
      title={hasFailed ? `${title} was not added` : `Adding ${title}`}
      actions={hasFailed ? afterFailure : privacy}
    >
      {report}
      {hasFailed && state.error.remedy.includes(HUB_LOGIN) && (
        <HubToken action="Save and try again" onSaved={retry} />
      )}
    </Card>
  );
}

/** A click moves the cards, so a double click's second could answer or share another import. */
export function ignoreSecondClick(event: MouseEvent): void {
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

/** Asks which of a source's models to add, or which model an adapter is for. */
function ModelChoice({ importKey, title, question, children }: ModelChoiceProperties): ReactNode {
  const { text, choices } = question;
  const [picks, setPicks] = useState(choices.length === 1 ? choices : []);
  // These choices are ways to add one adapter, so they rule each other out.
  const isOfAdapter = choices.some(({ base, first }) => base ?? first);
  const asksForBase = choices.every(({ base, first }) => base ?? first);
  const toggle = (choice: ImportChoice): void =>
    setPicks(
      isOfAdapter
        ? [choice]
        : choices.filter((other) => picks.includes(other) !== (other === choice)),
    );
  const actions = (
    <>
      <button onClick={() => dismissImport(importKey)}>Cancel</button>
      <button
        className="primary"
        disabled={picks.length === 0}
        onClick={() => pickModels(importKey, picks)}
      >
        Add
      </button>
    </>
  );
  return (
    <Card title={`${title}: choose ${asksForBase ? 'its base' : 'what to add'}`} actions={actions}>
      <p className="muted">{text}</p>
      <div className="stack tight model-choices">
        {choices.map((choice) => (
          <label key={choice.label} className="row">
            <input
              type={isOfAdapter ? 'radio' : 'checkbox'}
              name={importKey}
              checked={picks.includes(choice)}
              onChange={() => toggle(choice)}
            />
            <span className="grow">{choice.label}</span>
          </label>
        ))}
      </div>
      {children}
    </Card>
  );
}

/** One stage or edge to a line, which is how people read a manifest. */
function layOut(manifest: unknown): string {
  return JSON.stringify(manifest, null, 2).replace(/\{\n {6}[^{}]*\}/g, (entry) =>
    entry.replace(/\n\s+/g, ' '),
  );
}

/** The manifest that the host suggests for several graphs, to confirm or edit. */
function ProposalEditor({ importKey, question, children }: ProposalEditorProperties): ReactNode {
  const [text, setText] = useState(() => layOut(question.manifest));
  const [error, setError] = useState<ErrorBody>();
  const confirm = (): void => {
    try {
      setError(undefined);
      confirmManifest(importKey, JSON.parse(text));
    } catch (thrown) {
      setError({
        code: 'manifest_invalid',
        message: `That is not valid JSON: ${messageOf(thrown)}.`,
        remedy: 'Correct it.',
      });
    }
  };
  const addEach = (): void => {
    const { pick: folder = '.' } = question.source;
    const graphs = Object.values(graphsSchema.parse(question.manifest).stages);
    pickModels(
      importKey,
      graphs.map(({ graph }) => ({ pick: `${folder}/${graph}`, label: graph })),
    );
  };
  const actions = (
    <>
      <button onClick={() => dismissImport(importKey)}>Cancel</button>
      <button onClick={addEach}>Add each alone</button>
      <button className="primary" onClick={confirm}>
        Add as a stage graph
      </button>
    </>
  );
  return (
    <Card title="How do these graphs connect?" actions={actions}>
      <p className="muted">
        They came without a stagecoach.json. This one joins the tensors that match; edit it where it
        guessed wrong.
      </p>
      <textarea
        className="code manifest"
        aria-label="The manifest"
        spellCheck={false}
        value={text}
        onChange={({ target }) => setText(target.value)}
      />
      {error && <ErrorNotice error={error} />}
      {children}
    </Card>
  );
}

export function PrivacyChoice({ isPrivate, hint, onChange }: PrivacyChoiceProperties): ReactNode {
  const value = isPrivate ? 'private' : 'shared';
  return (
    <div className="row">
      <Segmented
        label="Who can use the model"
        options={CHOICES}
        value={value}
        onChange={(choice) => onChange(choice === 'private')}
      />
      <span className="small muted">{hint ?? MEANINGS[value]}</span>
    </div>
  );
}
