import { expect, test } from 'vitest';
import { folderWith, SAMPLE } from './support/folders.ts';
import { dense, plain, stockOutputs, X } from './support/graphs.ts';
import { openHost, openLender, type TestHost } from './support/host.ts';
import { addressOf, eventually } from './support/network.ts';

const share = async (host: TestHost, source: string, name = 'm') =>
  (await host.call('add', { source, name, private: false })).id;
const offersAt = (host: TestHost) => async () =>
  Object.fromEntries(
    (await host.call('network_models', {})).map((one) => [one.id, one.name_taken_by]),
  );
const namesAt = ({ host }: TestHost) =>
  Object.fromEntries(host.store.entries().map(({ name, id }) => [name, id]));

test('a name keeps its model, whoever shares another under it, until the owner takes that', async () => {
  const sharer = await openHost();
  const other = await openLender(sharer, { contribute: 'never' });
  let user = await openLender(other, { contribute: 'never' });
  const expected = plain(await stockOutputs(dense(), [X]));
  const expectTheFirst = async () =>
    expect(plain((await user.call('run', { model: 'm', inputs: [X] })).outputs)).toEqual(expected);
  const first = await share(sharer, folderWith({ 'm.onnx': dense() }));
  await eventually(offersAt(user)).toEqual({ [first]: null });
  await expectTheFirst();

  const second = await share(other, SAMPLE);
  await eventually(offersAt(user)).toEqual({ [first]: null, [second]: 'borrowed' });
  await user.host.library.model(second, AbortSignal.timeout(60_000));
  expect(namesAt(user)).toEqual({ m: first, [`m-${second.slice(0, 8)}`]: second });
  await user.call('remove', { model: second });
  expect(user.home.notices.list()).toEqual([]);

  // Its sharer replaces it, and then goes; and this host restarts.
  await share(sharer, SAMPLE);
  await eventually(offersAt(user)).toEqual({ [second]: 'borrowed' });
  await expectTheFirst();
  await Promise.all([sharer.close(), user.close()]);
  user = await openHost({ peer: [addressOf(other)] }, { home: user.home });
  await eventually(offersAt(user)).toEqual({ [second]: 'borrowed' });
  await expectTheFirst();
  expect(user.home.notices.list()).toMatchObject([
    { text: expect.stringMatching(/another model as "m"/) },
  ]);

  await expect(user.call('network_take', { model: 'm', id: first })).rejects.toMatchObject({
    code: 'model_not_found',
  });
  for (let click = 0; click < 2; click++)
    expect(await user.call('network_take', { model: 'm' })).toEqual({ name: 'm', id: second });
  expect([namesAt(user), user.host.routes.status()]).toEqual([{ m: second }, []]);
  expect(await offersAt(user)()).toEqual({ [second]: null });
});

test("neither the owner's model nor an id gives way to a member's model of that name", async () => {
  const sharer = await openHost();
  const user = await openLender(sharer);
  const own = await share(user, folderWith({ 'm.onnx': dense() }));
  const theirs = await share(sharer, SAMPLE);
  sharer.host.store.put({ ...sharer.host.store.entry('m'), name: own });
  await eventually(() => user.call('network_models', {})).toMatchObject([
    { name: 'm', id: theirs, name_taken_by: 'own' },
  ]);
  await expect(user.call('network_take', { model: 'm' })).rejects.toThrow(/added on this PC/);
  await expect(user.call('network_take', { model: own })).rejects.toThrow(/No member/);
  expect(namesAt(user)).toEqual({ m: own });
});
