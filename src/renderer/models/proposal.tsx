import { useState, type ReactNode } from 'react';
import { z } from 'zod';
import { messageOf, type ErrorBody } from '../../shared/errors.ts';
import { Card } from '../parts/card.tsx';
import { ErrorNotice } from '../parts/error-notice.tsx';
import { confirmManifest, dismissImport, pickModels, type Question } from './imports.ts';

const graphsSchema = z.object({ stages: z.record(z.string(), z.object({ graph: z.string() })) });

interface Properties {
  readonly importKey: string;
  readonly question: Question & { kind: 'manifest' };
  readonly children: ReactNode;
}

/** One stage or edge to a line, which is how people read a manifest. */
function layOut(manifest: unknown): string {
  return JSON.stringify(manifest, null, 2).replace(/\{\n {6}[^{}]*\}/g, (entry) =>
    entry.replace(/\n\s+/g, ' '),
  );
}

/** The manifest that the host suggests for several graphs, to confirm or edit. */
export function ProposalEditor({ importKey, question, children }: Properties): ReactNode {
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
