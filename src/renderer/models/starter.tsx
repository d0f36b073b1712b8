import type { ReactNode } from 'react';
import { addSource, useImports } from './imports.ts';

const STARTER_MODEL = 'HuggingFaceTB/SmolLM2-135M-Instruct';

export const STARTER_DESCRIPTION =
  'SmolLM2 135M is a small model to chat with: about 260 MiB, from Hugging Face.';

export function StarterButton(): ReactNode {
  const isFetching = useImports(({ tasks }) => tasks.get(STARTER_MODEL)?.phase === 'running');
  return (
    <button className="primary" disabled={isFetching} onClick={() => addSource(STARTER_MODEL)}>
      Get the starter model
    </button>
  );
}

export function StarterOffer(): ReactNode {
  return (
    <div className="row">
      <p className="grow muted">{STARTER_DESCRIPTION}</p>
      <StarterButton />
    </div>
  );
}
