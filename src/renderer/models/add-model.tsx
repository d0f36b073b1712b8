import { useState, type ReactNode } from 'react';
import type { Picked } from '../host/picked.ts';
import { goTo } from '../navigation.ts';
import { DropZone, type DropTarget } from '../parts/drop.tsx';
import { Icon } from '../parts/icon.tsx';
import { FileButton, Form, Switch } from '../parts/inputs.tsx';
import { Card } from '../parts/layout.tsx';
import { addChosen, addPicked, holdsModel } from './add-files.ts';
import { addSource } from './imports.ts';
import './models.css';

export function DropHint(): ReactNode {
  return (
    <div className="drop-hint empty">
      <p className="row">
        <Icon name="drop" />
        Drop GGUF or ONNX files, folders or zips anywhere
      </p>
      <div className="row wrap">
        <FileButton label="Choose files…" picks="files" onPick={addChosen} />
        <FileButton label="Choose a folder…" picks="folder" onPick={addChosen} />
      </div>
    </div>
  );
}

export function AddModel(): ReactNode {
  const [source, setSource] = useState('');
  const [isPrivate, setPrivate] = useState(false);
  const fetchModel = (): void => addSource(source.trim(), isPrivate || undefined);
  return (
    <Card title="Add a model">
      <div className="columns">
        <DropHint />
        <div className="stack">
          <Form className="row bottom" onSubmit={fetchModel}>
            <label className="field grow">
              Or fetch it from Hugging Face
              <input
                value={source}
                spellCheck={false}
                placeholder="owner/model, owner/model:Q4_K_M, or its address"
                onChange={({ target }) => setSource(target.value)}
              />
            </label>
            <button disabled={source.trim() === ''}>Fetch</button>
          </Form>
          <label className="row">
            <Switch label="Keep it private" isOn={isPrivate} onChange={setPrivate} />
            <span>
              Keep it private{' '}
              <span className="small muted">
                even if its repository is public. All other models start private.
              </span>
            </span>
          </label>
        </div>
      </div>
    </Card>
  );
}

async function takeDrop(picked: Picked, target: DropTarget | undefined): Promise<void> {
  // Whoever gets a folder that can't be read says why.
  const isInput = target && (target.takesAll ?? !(await holdsModel(picked).catch(() => false)));
  if (isInput && target.onDrop(picked)) return;
  goTo({ screen: 'models' });
  addPicked(picked);
}

const onDrop = (picked: Picked, target?: DropTarget): void => void takeDrop(picked, target);

/** A model can be dropped anywhere. Other files go to the screen or the row that they fall on. */
export function ModelDropZone(): ReactNode {
  return (
    <DropZone
      title="Drop to add"
      hint="What you add from this PC stays private until you share it."
      onDrop={onDrop}
    />
  );
}
