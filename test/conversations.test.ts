import fs from 'node:fs';
import { expect, test } from 'vitest';
import { MOST_CONVERSATIONS } from '../src/shared/conversations.ts';
import { openHost } from './support/host.ts';

const idOf = (number: number) => number.toString(16).padStart(32, '0');

function chat(number: number, answer = 'Ja, schön.') {
  return {
    id: idOf(number),
    title: `Chat ${number}`,
    updated_at: new Date(number * 1000).toISOString(),
    options: {},
    turns: [{ model: 'tiny', question: '<b>你好</b>', answer }],
  };
}

test('chats outlast their host, the newest first, with what a later version added', async () => {
  const first = await openHost();
  const later = { ...chat(2), folder: 'Work', turns: [{ ...chat(2).turns[0]!, rating: 5 }] };
  for (const one of [chat(1), later, chat(3)]) await first.call('conversation_save', one);
  await first.call('conversation_delete', { id: idOf(3) });
  await first.close();

  const { call } = await openHost({}, { home: first.home });
  expect((await call('conversations', {})).map(({ title }) => title)).toEqual(['Chat 2', 'Chat 1']);
  expect(await call('conversation_open', { id: idOf(2) })).toEqual(later);
  await expect(call('conversation_open', { id: idOf(3) })).rejects.toMatchObject({
    code: 'not_found',
  });
  await expect(call('conversation_delete', { id: '../home' })).rejects.toMatchObject({
    code: 'invalid_request',
  });
});

test('a damaged chat is listed, says what is wrong, and costs no other', async () => {
  const { call, home } = await openHost();
  for (const one of [chat(1), chat(2)]) await call('conversation_save', one);
  const file = home.path('conversations', `${idOf(2)}.json`);
  fs.truncateSync(file, 40);
  fs.writeFileSync(home.path('conversations', 'notes.json'), '');

  expect((await call('conversations', {})).map(({ title }) => title)).toEqual([
    'A damaged chat',
    'Chat 1',
  ]);
  await expect(call('conversation_open', { id: idOf(2) })).rejects.toThrow(
    `${file}" is not valid JSON`,
  );
  expect(await call('conversation_open', { id: idOf(1) })).toEqual(chat(1));
  expect(fs.statSync(file).size).toBe(40);
});

test('at a limit a save is refused, and what is stored stays', async () => {
  const { call, home } = await openHost();
  await call('conversation_save', chat(1));
  await expect(call('conversation_save', chat(1, 'x'.repeat(2 ** 21)))).rejects.toThrow(
    'the limit is 2.0 MiB',
  );
  expect(await call('conversation_open', { id: idOf(1) })).toEqual(chat(1));

  for (let number = 2; number <= MOST_CONVERSATIONS; number++) {
    fs.writeFileSync(
      home.path('conversations', `${idOf(number)}.json`),
      JSON.stringify(chat(number)),
    );
  }
  await expect(call('conversation_save', chat(0))).rejects.toThrow('holds at most 2000');
  await call('conversation_save', chat(1, 'Changed'));
  expect(await call('conversations', {})).toHaveLength(MOST_CONVERSATIONS);
});
