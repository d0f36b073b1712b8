import { table } from '../../src/main/cli/terminal.ts';
import type { Outcome } from './journal.ts';
import type { Findings } from './soak.ts';

const OUTCOMES: readonly Outcome[] = ['answered', 'cancelled', 'excused', 'failed', 'hung'];

export function describeFindings(findings: Findings): string {
  const { counts, trends, at_rest: atRest, faults } = findings;
  const requests = Object.entries(counts).map(([kind, count]) => [
    kind,
    ...OUTCOMES.map((outcome) => String(count[outcome] ?? 0)),
  ]);
  const usage = trends.map(({ host, measure, early, late, most }) => {
    const rest = atRest.find((one) => one.host === host);
    const values = [early, late, most, rest?.before[measure], rest?.after[measure]];
    return [host, measure, ...values.map((value) => String(Number(value?.toFixed(1))))];
  });
  return [
    table([['', ...OUTCOMES], ...requests]),
    `The longest request took ${findings.longest_request_s.toFixed(1)} s.`,
    table([['', '', 'early', 'late', 'allowed', 'at rest before', 'after'], ...usage]),
    faults.length === 0 ? 'No faults.' : `Faults:\n${faults.join('\n')}`,
  ].join('\n\n');
}
