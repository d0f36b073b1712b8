import fs from 'node:fs';
import { afterAll, beforeAll, expect, onTestFinished, test, vi } from 'vitest';
import { answersOf } from '../src/shared/conversations.ts';
import { blockChats, hangAfter } from './support/chats.ts';
import { openHost, startHost, type TestHost } from './support/host.ts';
import { reciter } from './support/reciter.ts';

const model = 'reciter';
const idOf = (number: number) => number.toString(16).padStart(32, '0');

let shared: TestHost;
const call: TestHost['call'] = (...parameters) => shared.call(...parameters);
beforeAll(async () => {
  shared = await startHost();
  await call('add', { source: reciter(['Good ', 'day.']) });
});
afterAll(() => shared.close());

/** A chat as the first release stored it. */
function storedChat(number: number, answer = 'Ja, schön.') {
  return {
    id: idOf(number),
    title: `Chat ${number}`,
    updated_at: new Date(number * 1000).toISOString(),
    options: {},
    turns: [{ model: 'tiny', question: '<b>你好</b>', answer }],
  };
}

const fileOf = (id: string, { home } = shared) => home.path('conversations', `${id}.json`);
const onDisk = (id: string, host = shared) => JSON.parse(fs.readFileSync(fileOf(id, host), 'utf8'));
function plant(chat: { id: string }, host = shared) {
  fs.mkdirSync(host.home.path('conversations'), { recursive: true });
  fs.writeFileSync(fileOf(chat.id, host), JSON.stringify(chat));
  return chat.id;
}

const view = (id?: string) => call('conversation_view', { id });
const answered = (id: string) =>
  expect.poll(async () => (await view(id)).answering).toBeUndefined();
async function ask(chat: string | object, question: string) {
  const { id } = await call('conversation_ask', { chat, model, question });
  await answered(id);
  return id;
}

test('every question adds to what the chat has, whoever asks, and a deleted chat stays deleted', async () => {
  const id = await ask({ options: { system: 'Be brief.' } }, 'One');
  const before = await view(id);
  expect(await call('conversation_view', { id, revision: before.revision })).toEqual({
    revision: before.revision,
  });
  await ask(id, 'Two');
  await call('conversation_change', { id, title: 'Counting' });
  await ask(id, 'Three');
  expect((await shared.status()).chats.revision).not.toBe(before.revision);
  expect(onDisk(id)).toMatchObject({
    title: 'Counting',
    options: { system: 'Be brief.' },
    turns: ['One', 'Two', 'Three'].map((question) => ({ question, answer: 'Good day.' })),
  });
  await expect(call('conversation_ask_again', { id, model, turn: 0 })).rejects.toThrow('changed');

  await call('conversation_delete', { id });
  const deleted = { code: 'not_found' };
  await expect(ask(id, 'Four')).rejects.toMatchObject(deleted);
  await expect(call('conversation_change', { id, title: 'Back' })).rejects.toMatchObject(deleted);
  expect((await view(id)).stored).toMatchObject({ open_error: deleted });
  expect(fs.existsSync(fileOf(id))).toBe(false);
  await expect(call('conversation_delete', { id: '../home' })).rejects.toMatchObject({
    code: 'invalid_request',
  });
});

test('an answer under way is stored as it grows, takes changes, and holds up only its own chat', async () => {
  hangAfter(shared, 'So far');
  const { id } = await call('conversation_ask', { chat: {}, model, question: 'Slow' });
  expect(onDisk(id).turns).toMatchObject([{ question: 'Slow' }]);
  expect((await view(id)).answering).toEqual({ answer: 'So far' });
  await expect(ask(id, 'Meanwhile')).rejects.toThrow('still being answered');
  expect(onDisk(await ask({}, 'Elsewhere')).turns).toMatchObject([{ answer: 'Good day.' }]);
  await call('conversation_change', { id, title: 'Renamed' });
  await expect
    .poll(() => onDisk(id))
    .toMatchObject({
      title: 'Renamed',
      turns: [{ answer: 'So far' }],
    });

  await call('conversation_delete', { id });
  expect((await shared.status()).chats.answering).toBe(0);
  expect(fs.existsSync(fileOf(id))).toBe(false);
});

test('asking again keeps every answer, and the model reads the one that is shown', async () => {
  const id = await ask({}, 'Hello');
  hangAfter(shared, 'Half');
  await call('conversation_ask_again', { id, model, turn: 0 });
  await expect.poll(async () => (await view(id)).answering).toEqual({ answer: 'Half' });
  await call('conversation_stop', { id });
  await call('conversation_ask_again', { id, model: 'ghost', turn: 0 });
  await answered(id);
  expect(answersOf(onDisk(id).turns[0])).toEqual([
    { model, answer: 'Good day.', measures: expect.objectContaining({ finish_reason: 'stop' }) },
    { model, answer: 'Half' },
    { model: 'ghost', answer: '', error: expect.objectContaining({ code: 'model_not_found' }) },
  ]);

  const requests = vi.spyOn(shared.host.generator, 'answer');
  onTestFinished(() => requests.mockRestore());
  const readAsFirstAnswer = async () => {
    await ask(id, 'And then?');
    return requests.mock.lastCall![0].messages![1]!.content;
  };
  expect(await readAsFirstAnswer()).toBe('Half');
  await call('conversation_show', { id, turn: 0, answer: 0 });
  expect(await readAsFirstAnswer()).toBe('Good day.');
  await expect(call('conversation_show', { id, turn: 0, answer: 3 })).rejects.toThrow('changed');

  await shared.host.conversations.renameModel(model, 'parrot');
  expect(answersOf(onDisk(id).turns[0]).map((one) => one.model)).toEqual([
    'parrot',
    'parrot',
    'ghost',
  ]);
});

test('while chats cannot be written they go on, and it is said until they are saved', async () => {
  const old = await ask({}, 'Before');
  const unblock = blockChats(shared);
  await ask(old, 'During');
  const fresh = await ask({}, 'New');
  await call('conversation_delete', { id: await ask({}, 'Unwanted') });
  await expect(call('conversation_delete', { id: old })).rejects.toThrow('is not deleted, because');
  const { stored } = await view(old);
  expect(stored!.problem!.message).toMatch(
    /^2 chats are not saved yet, because ".*" is not a folder/,
  );
  expect(stored!.unsaved_ids).toEqual([old, fresh]);
  expect(stored!.history.slice(0, 2).map(({ title }) => title)).toEqual(['New', 'Before']);

  unblock();
  await expect.poll(async () => (await view()).stored!.problem).toBeUndefined();
  expect(onDisk(old).turns).toMatchObject([{ question: 'Before' }, { answer: 'Good day.' }]);
  expect(onDisk(fresh).turns).toMatchObject([{ question: 'New', answer: 'Good day.' }]);
});

test('a damaged chat is listed, says what is wrong, is never written over, and costs no other', async () => {
  const [whole, cut] = [plant(storedChat(1)), plant(storedChat(2))];
  fs.truncateSync(fileOf(cut), 40);
  fs.writeFileSync(shared.home.path('conversations', 'notes.json'), '');
  const titles = async () => (await call('conversations', {})).map(({ title }) => title);

  expect(await titles()).toEqual(expect.arrayContaining(['A damaged chat', 'Chat 1']));
  expect((await view(cut)).stored!.open_error!.message).toContain(`${fileOf(cut)}" is not valid`);
  await expect(ask(cut, 'Hello')).rejects.toThrow('is not valid JSON');
  expect(fs.statSync(fileOf(cut)).size).toBe(40);
  expect(await call('conversation_open', { id: whole })).toEqual(storedChat(1));

  plant(storedChat(2));
  expect((await titles()).slice(-2)).toEqual(['Chat 2', 'Chat 1']);
});

test('a chat keeps the fields that a later version added', async () => {
  const [turn] = storedChat(3).turns;
  const later = { ...storedChat(3), folder: 'Work', turns: [{ ...turn, rating: 5 }] };
  await call('conversation_ask_again', { id: plant(later), model, turn: 0 });
  await answered(later.id);
  expect(onDisk(later.id)).toMatchObject({
    folder: 'Work',
    turns: [{ question: turn!.question, earlier_answers: [{ answer: turn!.answer, rating: 5 }] }],
  });
});

test('any number of chats is saved, and a full one refuses the question rather than the save', async () => {
  for (let number = 10; number < 2010; number++) plant(storedChat(number));
  const large = plant(storedChat(4, 'x'.repeat(3 * 2 ** 20)));
  await ask(large, 'More');
  expect(onDisk(large).turns).toHaveLength(2);
  await expect(ask(large, 'x'.repeat(2 ** 20))).rejects.toThrow('holds at most 4.0 MiB');
  expect(onDisk(large).turns).toHaveLength(2);

  const id = await ask({}, 'One more');
  expect(onDisk(id).title).toBe('One more');
  expect((await call('conversations', {})).length).toBeGreaterThan(2000);
});

test('a host that stops keeps the text so far, or tells the owner that it could not', async () => {
  const first = await openHost();
  hangAfter(first, 'So far');
  const { id } = await first.call('conversation_ask', { chat: {}, model, question: 'Kept' });
  await first.close();
  expect(onDisk(id, first).turns).toEqual([{ question: 'Kept', model, answer: 'So far' }]);

  blockChats(first);
  const second = await openHost({}, { home: first.home });
  expect((await second.call('conversation_view', {})).stored!.problem!.message).toContain(
    "Earlier chats can't be read",
  );
  await second.call('conversation_ask', { chat: {}, model, question: 'Lost' });
  await second.close();
  expect(first.home.notices.list()).toMatchObject([
    { text: expect.stringContaining('"Lost" in Chat were lost') },
  ]);
});
