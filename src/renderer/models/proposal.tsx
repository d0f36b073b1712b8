import { useState, type ReactNode } from 'react';
import { messageOf, type ErrorBody } from '../../shared/errors.ts';
import { Card } from '../parts/card.tsx';
import { ErrorNotice } from '../parts/error-notice.tsx';
import { confirmProposal, dropProposal, type Proposal } from './imports.ts';

/** One stage or edge to a line, which is how people read a manifest. */
function layOut(manifest: unknown): string {
  return JSON.stringify(manifest, null, 2).replace(/\{\n {6}[^{}]*\}/g, (entry) =>
    entry.replace(/\n\s+/g, ' '),
  );
}

/** The manifest that the host suggests for several graphs, to confirm or edit. */
export function ProposalEditor({
  subject,
  proposal,
}: {
  subject: string;
  proposal: Proposal;
}): ReactNode {
  const [text, setText] = useState(() => layOut(proposal.manifest));
  const [error, setError] = useState<ErrorBody>();
  const confirm = (): void => {
    try {
      setError(undefined);
      confirmProposal(subject, JSON.parse(text));
    } catch (thrown) {
      setError({
        code: 'manifest_invalid',
        message: `That is not valid JSON: ${messageOf(thrown)}.`,
        remedy: 'Correct it.',
      });
    }
  };
  const actions = (
    <>
      <button onClick={() => dropProposal(subject)}>Cancel</button>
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
    </Card>
  );
}
