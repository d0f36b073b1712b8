import type { ReactNode } from 'react';
import type { Entity } from '../../shared/tasks.ts';
import { Table, type Column } from '../parts/table.tsx';
import { useTyped } from '../parts/typed.ts';
import {
  formatScore,
  listAdded,
  TextField,
  TextForm,
  toneOf,
  type FormProperties,
} from './form-parts.tsx';
import { startRun, useRun } from './runs.ts';

const EXAMPLE = 'Henry Wells took the Overland Mail from St. Louis to San Francisco.';

export function kindOf(entity: Entity): string {
  return 'entity_group' in entity ? entity.entity_group : entity.entity;
}

/** Models often label each piece of a rare word as a new entity: "Z", "o", "ë Müller". */
export function joinPieces(entities: readonly Entity[]): Entity[] {
  const joined: Entity[] = [];
  for (const entity of entities.toSorted((a, b) => a.start - b.start)) {
    const last = joined.at(-1);
    // A later stage has seen each piece alone, so its labels don't hold for the word.
    if (last?.end !== entity.start || kindOf(last) !== kindOf(entity) || listAdded(entity))
      joined.push(entity);
    else
      joined[joined.length - 1] = {
        ...last,
        word: last.word + entity.word.replace(/^##/, ''),
        end: entity.end,
        score: Math.min(last.score, entity.score),
      };
  }
  return joined;
}

function MarkedText({ text, entities }: { text: string; entities: readonly Entity[] }): ReactNode {
  // An entity's place counts code points, and a string's indexes don't.
  const characters = Array.from(text);
  const between = (start: number, end?: number): string => characters.slice(start, end).join('');
  const kinds = entities.map(kindOf);
  const pieces: ReactNode[] = [];
  let at = 0;
  for (const entity of entities) {
    // Several tokens can share one character.
    const start = Math.max(entity.start, at);
    if (entity.end <= start) continue;
    pieces.push(
      between(at, start),
      <mark key={start} className={toneOf(kindOf(entity), kinds)} data-kind={kindOf(entity)}>
        {between(start, entity.end)}
      </mark>,
    );
    at = entity.end;
  }
  const columns: Column<Entity>[] = [
    { title: 'Entity', cell: ({ start, end }) => between(start, end) },
    { title: 'Kind', cell: kindOf },
    { title: 'Score', isNumber: true, cell: ({ score }) => formatScore(score) },
  ];
  if (entities.some(listAdded)) columns.push({ title: 'Later stages', cell: listAdded });
  return (
    <>
      <p className="marked" dir="auto" role="group" aria-label="The marked text" tabIndex={0}>
        {pieces}
        {between(at)}
      </p>
      <Table columns={columns} rows={entities} whenEmpty="No entity was found." />
    </>
  );
}

export function EntitiesForm({ model }: FormProperties): ReactNode {
  const typed = useTyped(`${model.id}/text`, EXAMPLE);
  const [text] = typed;
  const { inputs, results } = useRun<'token-classification'>(model);
  const find = text.trim() ? (): void => startRun(model, [text]) : undefined;
  return (
    <>
      <TextForm model={model} action="Find entities" onRun={find}>
        <TextField label="Text" typed={typed} />
      </TextForm>
      {results[0] && <MarkedText text={inputs[0] ?? ''} entities={joinPieces(results[0])} />}
    </>
  );
}
