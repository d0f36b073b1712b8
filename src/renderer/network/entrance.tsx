import { useState, type ReactNode } from 'react';
import type { Status } from '../../shared/status.ts';
import { call } from '../host/bridge.ts';
import type { Task } from '../host/task.ts';
import { Card } from '../parts/card.tsx';
import { Form } from '../parts/form.tsx';
import { ProgressLine, TaskReport } from '../parts/task-report.tsx';
import { Lending } from './lending.tsx';

export function Entrance({ status, task }: { status: Status; task: Task }): ReactNode {
  const [invite, setInvite] = useState('');
  const { state, isRunning, start } = task;
  return (
    <>
      <header>
        <h1>Network</h1>
        <p className="muted">
          PCs in a network lend each other their hardware, and together run models that none of them
          holds alone.
        </p>
      </header>
      <section className="notice stack tight" aria-label="What members can see">
        <h2>Share a network only with people you trust</h2>
        <ul>
          <li>Members can fetch your shared models. Private models stay on this PC.</li>
          <li>
            A determined peer can turn the hidden states that it computes for a chat back into your
            text.
          </li>
          <li>A peer sees the inputs of any other graph that it runs for you.</li>
        </ul>
      </section>
      <div className="columns">
        <Card title="Start a network">
          <div className="row">
            <p className="muted grow">You get an invite to pass to the other PCs.</p>
            <button
              className="primary"
              disabled={isRunning}
              onClick={() => start(() => call('network_create', {}))}
            >
              Create a network
            </button>
          </div>
        </Card>
        <Card title="Join a network">
          <Form className="row" onSubmit={() => start(() => call('network_join', { invite }))}>
            <input
              className="grow code"
              aria-label="Invite to join with"
              placeholder="Paste an invite: stagecoach://join/…"
              spellCheck={false}
              value={invite}
              onChange={({ target }) => setInvite(target.value)}
            />
            <button className="primary" disabled={isRunning || invite.trim() === ''}>
              Join
            </button>
          </Form>
        </Card>
      </div>
      {isRunning && <ProgressLine progress={{ text: 'Looking for the other PCs' }} />}
      <TaskReport state={state} />
      <Lending status={status} />
    </>
  );
}
