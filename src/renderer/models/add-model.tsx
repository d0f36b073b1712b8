import { useState, type ReactNode } from 'react';
import { Card } from '../parts/card.tsx';
import { Switch } from '../parts/choices.tsx';
import { FileButton } from '../parts/file-button.tsx';
import { Form } from '../parts/form.tsx';
import { Icon } from '../parts/icon.tsx';
import { addChosen } from './add-files.ts';
import { addSource } from './imports.ts';
import './models.css';

export function DropHint(): ReactNode {
  return (
    <div className="drop-hint empty">
      <p className="row">
        <Icon name="drop" />
        Drop ONNX files, folders or zips anywhere
      </p>
      <div className="row">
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
                placeholder="owner/model, or its address"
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
