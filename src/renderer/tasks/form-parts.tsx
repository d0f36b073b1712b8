// The parts that the tasks' forms have in common.
import type { ReactNode } from 'react';
import type { ModelSummary } from '../../shared/status.ts';
import { describeAdded, type Label } from '../../shared/tasks.ts';
import { OnceButton } from '../parts/button.tsx';
import { Bar } from '../parts/figures.tsx';
import { TaskReport } from '../parts/task-report.tsx';
import { formatDuration } from '../parts/words.ts';
import { useRun } from './runs.ts';
import './tasks.css';

export interface FormProperties {
  readonly model: ModelSummary;
}

/** The progress of the model's run, its failure, or what the host has noted about it. */
export function RunReport({ model, doing }: FormProperties & { doing: string }): ReactNode {
  const { state, notes, seconds } = useRun(model);
  return (
    <>
      <TaskReport state={state} doing={doing} />
      {notes.map((note) => (
        <p key={note} className="notice" role="note">
          {note}
        </p>
      ))}
      <p className="unseen" role="status">
        {seconds !== undefined && `Done in ${formatDuration(seconds)}`}
      </p>
    </>
  );
}

interface TextFormProperties extends FormProperties {
  /** The button's label. */
  readonly action: string;
  /** Undefined while something is missing. */
  readonly onRun: (() => void) | undefined;
  /** Shown beside the button. */
  readonly choices?: ReactNode;
  readonly children: ReactNode;
}

/** Fields, and the button that runs the task on them. Ctrl+Enter presses it. */
export function TextForm(properties: TextFormProperties): ReactNode {
  const { model, action, onRun, choices, children } = properties;
  const isBusy = useRun(model).state.phase === 'running' || !onRun;
  return (
    <div
      className="stack"
      onKeyDown={(event) => {
        if (event.key !== 'Enter' || event.nativeEvent.isComposing) return;
        const isInLine = event.target instanceof HTMLInputElement;
        if (!isInLine && !event.ctrlKey && !event.metaKey) return;
        event.preventDefault();
        if (!isBusy) onRun();
      }}
    >
      {children}
      <div className="row wrap bottom">
        {choices}
        <OnceButton className="primary" isBusy={isBusy} onClick={() => onRun?.()}>
          {action}
        </OnceButton>
      </div>
      <RunReport model={model} doing="Running" />
    </div>
  );
}

interface TextFieldProperties {
  readonly label: string;
  readonly typed: readonly [string, (text: string) => void];
}

export function TextField({ label, typed: [text, setText] }: TextFieldProperties): ReactNode {
  return (
    <label className="field">
      {label}
      <textarea dir="auto" value={text} onChange={({ target }) => setText(target.value)} />
    </label>
  );
}

interface SelectProperties extends TextFieldProperties {
  readonly options: readonly (readonly [value: string, label: string])[];
}

export function SelectField({ label, typed: [value, set], options }: SelectProperties): ReactNode {
  return (
    <label className="field">
      <span className="small muted">{label}</span>
      <select aria-label={label} value={value} onChange={({ target }) => set(target.value)}>
        {options.map(([option, text]) => (
          <option key={option} value={option}>
            {text}
          </option>
        ))}
      </select>
    </label>
  );
}

export function linesOf(text: string): string[] {
  return text.split('\n').filter((line) => line.trim() !== '');
}

/** A model without an activation gives scores of any size, so none is shown as a percentage. */
export function formatScore(score: number): string {
  return score.toFixed(3);
}

/** Leaves out the runners-up whose scores round to nothing. */
export function listLabels(labels: readonly Label[]): string {
  return labels
    .filter(({ score }, index) => index === 0 || Number(formatScore(score)) !== 0)
    .map(({ label, score }) => `${label} ${formatScore(score)}`)
    .join(' · ');
}

/** What later stages have made of a find or an entity: each thing found, or the three best labels. */
export function listAdded(item: object): string {
  return describeAdded(item, (found) =>
    listLabels(found.filter((one, index) => index < 3 || 'box' in one)),
  );
}

/** Labels with their scores, and with bars if those lie between 0 and 1. */
export function Scores({ title, labels }: { title: string; labels: readonly Label[] }): ReactNode {
  const hasBars = labels.every(({ score }) => score >= 0 && score <= 1);
  if (labels.length === 0) return null;
  return (
    <ol className="scores" aria-label={title} tabIndex={0}>
      {labels.map(({ label, score }, index) => (
        <li key={index}>
          <span dir="auto">{label}</span> <span className="score">{formatScore(score)}</span>
          {hasBars && <Bar label={label} value={score} total={1} />}
        </li>
      ))}
    </ol>
  );
}

const TONES = ['own', 'npu', 'cpu', 'gpu', 'green', 'red'];

/** The class of a label's colour. Labels get theirs in the order in which they first appear. */
export function toneOf(label: string, all: readonly string[]): string {
  return TONES[[...new Set(all)].indexOf(label) % TONES.length] ?? '';
}
