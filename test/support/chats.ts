import fs from 'node:fs';
import { onTestFinished, vi } from 'vitest';
import type { TestHost } from './host.ts';

/** Has the host's next answer give this much and then hang. Returns how to have it give more. */
export function hangAfter({ host }: TestHost, text: string) {
  let give: (more: string) => void;
  const answer = vi.spyOn(host.generator, 'answer').mockImplementationOnce((_request, listener) => {
    give = (more) =>
      void listener.onGrowth?.(0, { pieces: [{ kind: 'content', text: more }] } as never);
    give(text);
    return new Promise((_resolve, reject) => {
      listener.signal.addEventListener('abort', () => reject(listener.signal.reason as Error));
    });
  });
  onTestFinished(() => answer.mockRestore());
  return (more: string) => give(more);
}

/** Puts a file in the place of the chats' folder, which stops root too. Returns how to undo that. */
export function blockChats({ home }: TestHost) {
  const folder = home.path('conversations');
  fs.renameSync(folder, `${folder}.away`);
  fs.writeFileSync(folder, '');
  return () => {
    fs.rmSync(folder);
    fs.renameSync(`${folder}.away`, folder);
  };
}
