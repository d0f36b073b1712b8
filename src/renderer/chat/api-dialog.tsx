import { useState, type ReactNode } from 'react';
import { Segmented } from '../parts/choices.tsx';
import { CodeBlock, CopyField } from '../parts/copy.tsx';
import { Dialog } from '../parts/dialog.tsx';
import { LANGUAGES, snippetOf, type Language } from './snippets.ts';

interface Properties {
  readonly address: string;
  readonly model: string;
  readonly needsKey: boolean;
  readonly onClose: () => void;
}

export function ApiDialog({ address, model, needsKey, onClose }: Properties): ReactNode {
  const [language, setLanguage] = useState<Language>('python');
  return (
    <Dialog title="Use it from other programs" isWide onClose={onClose}>
      <p className="muted">
        Any OpenAI-compatible client works with this address,{' '}
        {needsKey ? 'and this PC’s API key.' : 'without a key.'}
      </p>
      <CopyField label="The API’s address" text={address} />
      <Segmented label="Language" options={LANGUAGES} value={language} onChange={setLanguage} />
      <CodeBlock label={LANGUAGES[language]} text={snippetOf(language, address, model, needsKey)} />
    </Dialog>
  );
}
