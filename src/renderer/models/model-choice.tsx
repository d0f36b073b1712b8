import { useState, type ReactNode } from 'react';
import type { ImportChoice } from '../../shared/model-sources.ts';
import { Card } from '../parts/card.tsx';
import { dismissImport, pickModels, type Question } from './imports.ts';

interface Properties {
  readonly importKey: string;
  readonly title: string;
  readonly question: Question & { kind: 'choice' };
  readonly children: ReactNode;
}

/** Asks which of a source's models to add. */
export function ModelChoice({ importKey, title, question, children }: Properties): ReactNode {
  const { text, choices } = question;
  const [picks, setPicks] = useState(choices.length === 1 ? choices : []);
  const toggle = (choice: ImportChoice): void =>
    setPicks(choices.filter((other) => picks.includes(other) !== (other === choice)));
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
    <Card title={`${title}: choose what to add`} actions={actions}>
      <p className="muted">{text}</p>
      <div className="stack tight model-choices">
        {choices.map((choice) => (
          <label key={choice.pick} className="row">
            <input
              type="checkbox"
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
