import type { ReactNode } from 'react';
import type { ChatResult } from '../../shared/bridge.ts';
import { counted } from '../parts/counted.ts';
import { ProgressLine, TaskReport } from '../parts/task-report.tsx';
import { hostNameOf } from '../stages/stage-table.tsx';
import type { Turn } from './conversation.ts';

function Measures({ model, result }: { model: string; result: ChatResult }): ReactNode {
  const { ttft_ms: firstTokenMs, tokens_per_s: speed, output_ids: tokens, route } = result;
  const figures = [
    model,
    `${Math.round(firstTokenMs)} ms to first token`,
    speed !== null && `${speed.toFixed(1)} tokens/s`,
    counted(tokens.length, 'token'),
    result.finish_reason === 'length' && 'cut off at the length limit',
  ];
  const legs = route.map(
    (stage) => `${hostNameOf(stage)}, ${stage.device.toUpperCase()} (${stage.name})`,
  );
  return (
    <footer className="small muted">
      <p>{figures.filter(Boolean).join(' · ')}</p>
      <p>Route: {legs.join(' → ')}</p>
    </footer>
  );
}

/** A question, its answer, and how the answer was made. */
export function Exchange({ turn }: { turn: Turn }): ReactNode {
  const { question, model, answer, task, result } = turn;
  return (
    <article className="stack" aria-busy={task.phase === 'running'}>
      <p className="question">{question}</p>
      {answer !== '' && <p className="answer">{answer}</p>}
      {task.phase === 'running' && answer === '' && (
        <ProgressLine progress={task.progress ?? { text: 'Reading your message' }} />
      )}
      <TaskReport state={task} />
      {result && <Measures model={model} result={result} />}
      {!result && task.phase === 'idle' && <footer className="small muted">Stopped</footer>}
    </article>
  );
}
