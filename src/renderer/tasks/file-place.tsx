import type { ReactNode } from 'react';
import { pickedByChooser } from '../host/picked.ts';
import { usePastedFiles } from '../parts/drop.tsx';
import { Icon } from '../parts/icon.tsx';
import { FileButton } from '../parts/inputs.tsx';
import type { FormProperties } from './form-parts.tsx';
import { giveTo } from './give.ts';

interface Properties extends FormProperties {
  readonly noun: string;
  readonly picks: 'pictures' | 'sounds';
  /** Other ways to get a file. */
  readonly children?: ReactNode;
}

/** Takes a file for a model's task. The model's whole page takes drops. */
export function FilePlace({ model, noun, picks, children }: Properties): ReactNode {
  const give = (files: readonly File[]): void => giveTo(model, pickedByChooser(files));
  usePastedFiles(give);
  return (
    <div className="drop-hint file-place row wrap">
      <Icon name="drop" />
      <p className="muted">Drop or paste a {noun}</p>
      <FileButton label={`Choose a ${noun}…`} picks={picks} onPick={give} />
      {children}
    </div>
  );
}
