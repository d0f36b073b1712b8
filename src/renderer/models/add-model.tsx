import { useEffect, useState, type ReactNode } from 'react';
import { goTo } from '../navigation.ts';
import { Icon } from '../parts/icon.tsx';
import { FileButton, Form, Switch } from '../parts/inputs.tsx';
import { Card } from '../parts/layout.tsx';
import { addChosen, addDropped } from './add-files.ts';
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

/** Makes the whole window a place to drop a model. */
export function DropZone(): ReactNode {
  // Entering and leaving are reported for every element that the pointer crosses.
  const [depth, setDepth] = useState(0);
  useEffect(() => {
    const mounted = new AbortController();
    const on = (
      type: 'dragenter' | 'dragover' | 'dragleave' | 'drop',
      handle?: (transfer: DataTransfer) => void,
    ): void => {
      const listener = (event: DragEvent): void => {
        if (!event.dataTransfer?.types.includes('Files')) return;
        event.preventDefault();
        handle?.(event.dataTransfer);
      };
      addEventListener(type, listener, { signal: mounted.signal });
    };
    on('dragenter', () => setDepth((entered) => entered + 1));
    on('dragleave', () => setDepth((entered) => Math.max(entered - 1, 0)));
    on('dragover');
    on('drop', (transfer) => {
      setDepth(0);
      goTo({ screen: 'models' });
      addDropped(transfer);
    });
    return () => mounted.abort();
  }, []);
  if (depth === 0) return null;
  return (
    <div className="drop-cover empty">
      <Icon name="drop" />
      <h2>Drop to add</h2>
      <p>What you add from this PC stays private until you share it.</p>
    </div>
  );
}
