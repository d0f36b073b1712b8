import type { ReactNode } from 'react';
import type { Status } from '../../shared/status.ts';
import { goTo, usePlace } from '../navigation.ts';
import { addSource, useImports } from './imports.ts';

const STARTER_MODEL = 'HuggingFaceTB/SmolLM2-135M-Instruct';

export const STARTER_DESCRIPTION =
  'SmolLM2 135M is a small model to chat with: about 260 MiB, from Hugging Face.';

export function StarterButton(): ReactNode {
  const isFetching = useImports(({ tasks }) => tasks.get(STARTER_MODEL)?.phase === 'running');
  const screen = usePlace((place) => place.screen);
  const fetchStarter = (): void => {
    // A model's page has no place for the progress.
    goTo({ screen });
    addSource(STARTER_MODEL);
  };
  return (
    <button className="primary" disabled={isFetching} onClick={fetchStarter}>
      Get the starter model
    </button>
  );
}

/** Shown until there is a language model. */
export function StarterOffer({ status, lead }: { status: Status; lead: string }): ReactNode {
  if (status.models.some(({ kind }) => kind === 'language')) return null;
  return (
    <div className="card slim row">
      <p className="grow">
        {lead} <span className="muted">{STARTER_DESCRIPTION}</span>
      </p>
      <StarterButton />
    </div>
  );
}
