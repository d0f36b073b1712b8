// A chat's pictures: those that wait in the composer, and those of its questions.
import { useEffect, useState, type ComponentProps, type ReactNode } from 'react';
import type { StoredPicture } from '../../shared/conversations.ts';
import { call } from '../host/bridge.ts';
import { Dialog } from '../parts/dialog.tsx';
import { useSource } from '../parts/files.ts';
import { Icon, IconButton } from '../parts/icon.tsx';
import { detach, useChat } from './conversation.ts';

function Picture({ file, ...rest }: { file: Blob } & ComponentProps<'img'>): ReactNode {
  const image = useSource<HTMLImageElement>(file);
  return <img ref={image} draggable={false} {...rest} />;
}

/** A picture that can't be shown gets a symbol in its place, and one that is still on its way an empty frame. */
function Thumbnail({ name, file }: { name: string; file: Blob | null | undefined }): ReactNode {
  const [isBroken, setBroken] = useState(false);
  const [isOpen, setOpen] = useState(false);
  if (file === null || isBroken) {
    const label = `${name} can't be shown`;
    return (
      <span className="thumbnail muted" role="img" aria-label={label} title={label}>
        <Icon name="picture" />
      </span>
    );
  }
  if (file === undefined) return <span className="thumbnail" />;
  return (
    <>
      <button type="button" className="thumbnail" title={name} onClick={() => setOpen(true)}>
        <Picture file={file} alt={name} onError={() => setBroken(true)} />
      </button>
      {isOpen && (
        <Dialog title={name} isWide onClose={() => setOpen(false)}>
          <Picture className="enlarged" file={file} alt={name} />
        </Dialog>
      )}
    </>
  );
}

export function Attachments(): ReactNode {
  const attached = useChat((chat) => chat.attached);
  if (attached.length === 0) return null;
  return (
    <ul className="thumbnails attached" aria-label="Attached pictures">
      {attached.map(({ key, file }) => (
        <li key={key}>
          <Thumbnail name={file.name} file={file} />
          <IconButton icon="close" label={`Remove ${file.name}`} onClick={() => detach(key)} />
        </li>
      ))}
    </ul>
  );
}

function StoredThumbnail({ id, hash, name }: StoredPicture & { id: string }): ReactNode {
  const [file, setFile] = useState<Blob | null>();
  useEffect(() => {
    const mounted = new AbortController();
    call('conversation_picture', { id, hash }, { signal: mounted.signal }).then(
      ({ bytes }) => setFile(new Blob([new Uint8Array(bytes)])),
      () => mounted.signal.aborted || setFile(null),
    );
    return () => mounted.abort();
  }, [id, hash]);
  return <Thumbnail name={name} file={file} />;
}

export function QuestionPictures(properties: {
  readonly id: string;
  readonly pictures: readonly StoredPicture[];
}): ReactNode {
  return (
    <ul className="thumbnails" aria-label="Pictures of this question">
      {properties.pictures.map(({ hash, name }, index) => (
        <li key={index}>
          <StoredThumbnail id={properties.id} hash={hash} name={name} />
        </li>
      ))}
    </ul>
  );
}
