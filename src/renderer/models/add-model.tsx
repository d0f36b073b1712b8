import { useState, type ReactNode } from 'react';
import { Card } from '../parts/card.tsx';
import { FileButton } from '../parts/file-button.tsx';
import { Form } from '../parts/form.tsx';
import { Icon } from '../parts/icon.tsx';
import { addChosen, addSource, useImports } from './imports.ts';
import './models.css';

export function AddModel(): ReactNode {
  const [source, setSource] = useState('');
  const keepsPrivate = useImports((imports) => imports.keepsPrivate);
  return (
    <Card title="Add a model">
      <div className="columns">
        <div className="drop-hint empty">
          <Icon name="drop" />
          <p>Drop an ONNX file, a folder or a zip anywhere in this window</p>
          <div className="row">
            <FileButton label="Choose files…" picks="files" onPick={addChosen} />
            <FileButton label="Choose a folder…" picks="folder" onPick={addChosen} />
          </div>
        </div>
        <div className="stack">
          <Form className="row bottom" onSubmit={() => addSource(source.trim())}>
            <label className="field grow">
              Or fetch it from Hugging Face
              <input
                value={source}
                placeholder="owner/model, or its address"
                onChange={({ target }) => setSource(target.value)}
              />
            </label>
            <button disabled={source.trim() === ''}>Fetch</button>
          </Form>
          <label className="choice">
            <input
              type="checkbox"
              checked={keepsPrivate}
              onChange={({ target }) => useImports.setState({ keepsPrivate: target.checked })}
            />
            <span>
              Keep it private
              <small>
                Members of your network can fetch and run a shared model. A private one stays on
                this PC.
              </small>
            </span>
          </label>
        </div>
      </div>
    </Card>
  );
}
