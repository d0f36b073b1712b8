import os from 'node:os';
import type { Result } from '../../shared/bridge.ts';
import { StagecoachError } from '../../shared/errors.ts';
import type { MemoryStatus } from '../../shared/memory.ts';
import { MIB } from '../../shared/sizes.ts';
import { checkSettings } from '../home/settings-file.ts';
import { limitsOf, MACHINE } from '../machine/limits.ts';
import type { Holder } from '../placement/placer.ts';
import type { Handlers, Services } from './services.ts';

/** Free memory changes all the time, and each change is an event for the UI. */
const FREE_STEP_BYTES = 16 * MIB;

function statusesOf(holders: readonly Holder[]): Result<'release'>['released'] {
  return holders.flatMap(({ reservations }) =>
    reservations.map((reservation) => reservation.status()),
  );
}

export function memoryStatus({ ledger }: Services): MemoryStatus {
  const limits = ledger.limits();
  return {
    total_bytes: os.totalmem(),
    free_bytes: Math.floor(os.freemem() / FREE_STEP_BYTES) * FREE_STEP_BYTES,
    capacity_bytes: limits.get(MACHINE)?.capacityBytes ?? 0,
    reserved_bytes: ledger.reservedBytes,
    limits: [...limits].flatMap(
      ([account, { device, poolName, totalBytes, capacityBytes, isPresent }]) => {
        const reservedBytes = ledger.bytesUnder(account);
        if (device === null || (!isPresent && reservedBytes === 0)) return [];
        return {
          device,
          pool: poolName,
          total_bytes: totalBytes,
          capacity_bytes: capacityBytes,
          reserved_bytes: reservedBytes,
        };
      },
    ),
    reservations: ledger.reservations.map((reservation) => reservation.status()),
  };
}

export const MEMORY_HANDLERS: Handlers<'limit_preview' | 'release'> = {
  limit_preview({ host }, { key, value }) {
    const settings = { ...host.settings.current, ...checkSettings({ [key]: value ?? null }) };
    const limits = limitsOf(settings, os.totalmem(), host.hardware.devices);
    return { unloads: statusesOf(host.ledger.mustGo(host.holders(), limits)) };
  },

  async release({ host }, { reservation: id }) {
    const matches = host.ledger.reservations.filter((reservation) => reservation.id.startsWith(id));
    const [reservation] = matches;
    if (!reservation || matches.length > 1) {
      throw new StagecoachError(
        'not_found',
        `There is no one reservation "${id}".`,
        '"stagecoach memory" lists them.',
      );
    }
    const holder = host.holders().find(({ reservations }) => reservations.includes(reservation));
    if (!holder) {
      throw new StagecoachError(
        'invalid_request',
        `The worker of "${reservation.claim.owner}" has not been seen to exit, so its memory stays charged.`,
        'It comes back by itself when the worker is gone. A driver that holds it may need a restart of the PC.',
      );
    }
    if (host.shard.holders().some(({ reservations }) => reservations.includes(reservation))) {
      throw new StagecoachError(
        'invalid_request',
        'That is the memory of the shard that this host serves, which would be loaded again at once.',
        'Set --shard to null.',
      );
    }
    const released = statusesOf([holder]);
    // A compile that was only interrupted would start again.
    if (await host.stages.compiles.cancelHolder(reservation)) return { released };
    // A kept model would be loaded again within a minute.
    const entry = host.store.entries().find(({ name }) => name === reservation.claim.model);
    if (entry?.kept && !reservation.claim.lent) host.store.put({ ...entry, kept: false });
    await holder.unload();
    return { released };
  },
};
