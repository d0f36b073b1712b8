import { json } from 'node:stream/consumers';
import { describe, expect, test } from 'vitest';
import { PrefixCache } from '../src/main/engine/prefix-cache.ts';
import { ActivationLog } from '../src/main/placement/activation-log.ts';
import { openHost, openLender, type TestHost } from './support/host.ts';
import {
  eventually,
  givenTokens,
  killWorker,
  meddle,
  overTwoLenders,
  requester,
} from './support/network.ts';
import { postFrom } from './support/other-address.ts';
import { LONG, MEDIUM, SHORT } from './support/reference.ts';
import { tinyLlama } from './support/tiny-llama.ts';

/** Goes on from a case's prompt and so many tokens of its answer. Resolves with the cached tokens. */
async function goOn(host: TestHost, known: typeof LONG, from: number, to: number, fields = {}) {
  const response = await host.post('/v1/completions', {
    ...{ model: 'tiny', temperature: 0, ignore_eos: true, max_tokens: to - from, ...fields },
    input_ids: [...known.prompt_ids, ...known.output_ids.slice(0, from)],
  });
  const { choices, usage } = await response.json();
  expect(choices[0].output_ids).toEqual(known.output_ids.slice(from, to));
  return usage.prompt_tokens_details.cached_tokens;
}

async function hostWith(flags = {}) {
  const host = await openHost({ speculation: false, ...flags });
  await host.call('add', { source: tinyLlama(), quantize: 'none', private: false });
  return host;
}

describe('on one host', () => {
  test('conversations go on from their own tokens, until their slots are needed', async () => {
    const host = await hostWith({ parallel: 2, stages: 2 });
    expect(await goOn(host, LONG, 0, 8)).toBe(0);
    const { reservedBytes } = host.host.ledger;
    expect(await goOn(host, MEDIUM, 0, 8)).toBe(0);
    // The last token of an answer is never fed.
    expect(await goOn(host, LONG, 12, 24)).toBe(300 + 7);
    expect(await goOn(host, LONG, 0, 24)).toBe(298);
    expect(await goOn(host, SHORT, 0, 8)).toBe(0);
    expect(await goOn(host, LONG, 4, 8)).toBe(302);
    expect(await goOn(host, MEDIUM, 12, 24)).toBe(0);
    expect(host.host.ledger.reservedBytes).toBe(reservedBytes);
    expect((await host.status()).stages.map((stage) => stage.active_sequences)).toEqual([0, 0]);

    await host.greedy('tiny', LONG.prompt_ids, 1);
    const branch = [...LONG.prompt_ids.slice(0, 280), 1, 2, 3];
    const ask = (fields = {}) =>
      host.call('chat', { input_ids: branch, max_tokens: 1, temperature: 0, ...fields });
    const [warm, cold] = [await ask(), await ask({ cache_prompt: false })];
    expect([warm.cached_tokens, cold.cached_tokens]).toEqual([280, 0]);
    expect(warm.output_ids).toEqual(cold.output_ids);
  });

  test('only requests with the same address, user and cache_salt share a prefix', async () => {
    // With one slot, each takes the very slot that holds its prompt.
    const host = await hostWith({ parallel: 1 });
    const clients = [
      {},
      { user: 'a' },
      { user: 'b' },
      { user: 'b', cache_salt: 's' },
      { user: 'b', cache_salt: 't' },
      { cache_salt: 't' },
      { extra_key: 't' },
      {},
    ];
    for (const client of clients)
      expect([await goOn(host, LONG, 0, 2, client), await goOn(host, LONG, 0, 2, client)]).toEqual([
        0, 298,
      ]);
    const body = { input_ids: LONG.prompt_ids, max_tokens: 1 };
    const { usage } = await postFrom(
      '127.0.0.2',
      `${host.url}/generate`,
      JSON.stringify(body),
    ).then(json);
    expect(usage.prompt_tokens_details.cached_tokens).toBe(0);
    await goOn(host, LONG, 0, 2);
    expect((await host.call('chat', body)).cached_tokens).toBe(0);
  });

  test('a request or the owner can do without', async () => {
    const host = await hostWith();
    await goOn(host, LONG, 0, 4, { cache_prompt: false });
    expect(await goOn(host, LONG, 0, 4)).toBe(0);
    await host.call('config_set', { key: 'prefix_cache', value: false });
    expect(await goOn(host, LONG, 0, 4)).toBe(0);
  });

  test('a batch runs over a kept sequence, and leaves it whole', async () => {
    const host = await hostWith({ parallel: 3 });
    for (const known of [SHORT, LONG, MEDIUM]) await goOn(host, known, 0, 4);
    const batches: number[] = [];
    meddle(host, (results) => batches.push(results.length));
    await Promise.all([goOn(host, SHORT, 4, 24), goOn(host, MEDIUM, 4, 24)]);
    expect(batches).toContain(2);
    expect(await goOn(host, LONG, 8, 24)).toBe(303);
  });
});

test('conversations with one long opening each get a slot, and share it once none is left', () => {
  const cache = new PrefixCache(2);
  const chat = (token: number) => [...Array(300).fill(0), ...Array(1500).fill(token)];
  const keep = (name: string, tokens: number[]) =>
    cache.keep({ name, tokens, log: new ActivationLog(), scope: 'one' });
  const take = (tokens: number[]) => cache.take(tokens, 'one', 0);
  keep('first', chat(1));
  expect(take(chat(2))).toBeUndefined();
  keep('other', [9, 9, 9]);
  keep('second', chat(2));
  expect(take(chat(3))?.name).toBe('second');
});

test('a prompt leaves a recurrent sequence alone if no snapshot is of use to it', () => {
  const taken = (firstSnapshot: number) => {
    const cache = new PrefixCache(2);
    cache.keep({
      name: 'kept',
      tokens: Array(100).fill(1),
      log: new ActivationLog(),
      scope: '',
      firstSnapshot,
    });
    return cache.take([...Array(80).fill(1), 2, 2, 2], '', 0)?.name;
  };
  expect([taken(90), taken(70)]).toEqual([undefined, 'kept']);
});

test('which slot a prompt gets does not depend on what other clients have sent', () => {
  const taken = (token: number, slots: number) => {
    const cache = new PrefixCache(slots);
    cache.keep({ name: 'old', tokens: [9, 9, 9], log: new ActivationLog(), scope: 'prober' });
    cache.keep({ name: 'secret', tokens: [1, 1, 1], log: new ActivationLog(), scope: 'other' });
    return cache.take(Array(4).fill(token), 'prober', 0)?.name;
  };
  expect([taken(1, 2), taken(2, 2)]).toEqual(['old', 'old']);
  expect([taken(1, 3), taken(2, 3)]).toEqual([undefined, undefined]);
});

describe('over peers', () => {
  test('only new tokens travel, and a lost stage is still rebuilt alone', async () => {
    const { a, first, second } = await overTwoLenders();
    await goOn(a, LONG, 0, 8);
    expect(await goOn(a, LONG, 10, 14)).toBe(307);
    expect([first, second].map(givenTokens)).toEqual([313, 313]);

    await openLender(a, { name: 'stand-in', max_layers: 3 });
    meddle(second, (_, count) => count === 3 && killWorker(second));
    expect(await goOn(a, LONG, 16, 24)).toBe(313);
    expect(givenTokens(first)).toBeLessThanOrEqual(323 + 1);
  });

  test("a member gets nothing of another's prompt, and is not kept out by it", async () => {
    const flags = { parallel: 1, max_layers: 0 };
    const a = await requester(flags);
    const lender = await openLender(a, { max_layers: 6 });
    await goOn(a, LONG, 0, 4);
    const b = await openLender(a, { ...flags, name: 'b', contribute: 'never' });
    await eventually(() => b.lenders()).toHaveLength(1);
    expect(await goOn(b, LONG, 0, 4)).toBe(0);
    expect(lender.host.stages.list()).toHaveLength(1);
    expect(await goOn(a, LONG, 6, 12)).toBe(0);
    expect(await goOn(a, LONG, 14, 24)).toBe(311);
  });
});
