import { useState, type ReactNode } from 'react';
import { Card } from '../parts/card.tsx';
import { FileButton } from '../parts/file-button.tsx';
import { Form } from '../parts/form.tsx';
import { Icon } from '../parts/icon.tsx';
import { addChosen } from './add-files.ts';
import { addSource } from './imports.ts';
import { ImportPrivacy } from './privacy.tsx';
import './models.css';

export function DropHint(): ReactNode {
  return (
    <div className="drop-hint empty">
      <p className="row">
        <Icon name="drop" />
        Drop an ONNX file, a folder or a zip anywhere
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
  return (
    <Card title="Add a model">
      <div className="columns">
        <DropHint />
        <div className="stack">
          <Form className="row bottom" onSubmit={() => addSource(source.trim())}>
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
          <ImportPrivacy />
        </div>
      </div>
    </Card>
  );
}
