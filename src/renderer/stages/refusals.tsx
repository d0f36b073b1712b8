import type { ReactNode } from 'react';
import { uniqueBy } from '../../shared/lists.ts';
import type { ModelSummary, StageStatus } from '../../shared/status.ts';
import { ErrorNotice } from '../parts/error-notice.tsx';

interface Properties {
  readonly model: ModelSummary;
  readonly stages: readonly StageStatus[];
  /** The one stage to show them of. */
  readonly only?: string;
}

/** Those that this host has kept, and those that loaded stages report, which may be a peer's. */
export function Refusals({ model, stages, only }: Properties): ReactNode {
  const live = stages.flatMap(({ name, refusals }) =>
    refusals.map((one) => ({ ...one, stage: name })),
  );
  const all = uniqueBy(
    [...live, ...model.refusals],
    (one) => `${one.stage}/${one.device}/${one.code}`,
  );
  return all
    .filter(({ stage }) => only === undefined || stage === only)
    .map((refusal, index) => {
      const name = refusal.device_name === undefined ? '' : ` (${refusal.device_name})`;
      const headline = `“${refusal.stage}” can’t run on the ${refusal.device.toUpperCase()}${name}`;
      return <ErrorNotice key={index} headline={headline} error={refusal} />;
    });
}
