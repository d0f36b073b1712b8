import type { ReactNode } from 'react';
import { addSource, STARTER_MODEL, useImports } from './imports.ts';

export function StarterButton(): ReactNode {
  const isFetching = useImports(({ tasks }) => tasks.get(STARTER_MODEL)?.phase === 'running');
  return (
    <button className="primary" disabled={isFetching} onClick={() => addSource(STARTER_MODEL)}>
      Get the starter model
    </button>
  );
}

export const STARTER_DESCRIPTION =
  'SmolLM2 135M is a small chat model that runs on any PC. It is a download of about 260 MiB from Hugging Face.';
