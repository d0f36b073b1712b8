import { randomUUID } from 'node:crypto';
import { at } from '../../shared/lists.ts';
import { totalOf, type ReservationStatus } from '../../shared/memory.ts';
import {
  bytesUnder,
  overBudget,
  poolBytesOf,
  shortfallOf,
  type Charge,
  type Shortfall,
} from './charge.ts';
import { MACHINE, type Limits } from './limits.ts';

/** A request for one worker's memory. */
export interface Claim extends Pick<ReservationStatus, 'owner' | 'model' | 'lent'> {
  /** What the worker would cost on each device that it may use, the preferred device first. */
  readonly options: readonly Charge[];
}

/** Bytes granted to one worker. */
export class Reservation {
  readonly id = randomUUID();
  measuredBytes: number | null = null;
  /** Set for a worker whose exit can't be confirmed: its bytes stay charged. */
  isQuarantined = false;
  /** Only a loan or a replica has this. It ends that, and resolves when the bytes are back or quarantined. */
  recall: (() => Promise<void>) | undefined;

  constructor(
    readonly claim: Claim,
    /** Only the ledger changes it. */
    public charge: Charge,
  ) {}

  status(): ReservationStatus {
    const { id, claim, charge } = this;
    return {
      id,
      owner: claim.owner,
      model: claim.model,
      lent: claim.lent,
      device: charge.device,
      bytes: totalOf(charge.items),
      own_memory_bytes: poolBytesOf(charge),
      items: charge.items,
      measured_bytes: this.measuredBytes,
      state: this.isQuarantined ? 'quarantined' : 'active',
    };
  }
}

/** Keeps account of the RAM, which CPU, iGPU and NPU share, and of each discrete GPU's own memory. */
export class Ledger {
  private readonly granted = new Set<Reservation>();

  constructor(readonly limits: () => Limits) {}

  get reservations(): Reservation[] {
    return [...this.granted];
  }

  get reservedBytes(): number {
    return this.bytesUnder(MACHINE);
  }

  /** The most RAM that one more worker could get, on any device of this PC. */
  get freeBytes(): number {
    const devices = [...this.limits()].filter(([, { device, isPresent }]) => device && isPresent);
    const onDevices = devices.map(([account]) => this.freeUnder(account));
    return Math.min(Math.max(...onDevices), this.freeUnder(MACHINE));
  }

  /** What an account's limit leaves, if the `released` were gone. */
  freeUnder(account: string, released: readonly Reservation[] = []): number {
    const capacityBytes = this.limits().get(account)?.capacityBytes ?? 0;
    return Math.max(capacityBytes - bytesUnder(account, this.chargesWithout(released)), 0);
  }

  bytesUnder(account: string): number {
    return bytesUnder(account, this.chargesWithout([]));
  }

  /** Why the claims can't be granted, even with the `released` gone; undefined if they can. */
  shortfall(
    claims: readonly Claim[],
    released: readonly Reservation[] = [],
  ): Shortfall | undefined {
    return shortfallOf(this.limits(), this.chargesWithout(released), this.choose(claims, released));
  }

  /** Grants every claim, or throws and grants none. */
  reserve(what: string, claims: readonly Claim[]): Reservation[] {
    const shortfall = this.shortfall(claims);
    if (shortfall) throw overBudget(what, shortfall);
    const reservations = this.choose(claims, []).map(
      (charge, index) => new Reservation(at(claims, index), charge),
    );
    for (const reservation of reservations) this.granted.add(reservation);
    return reservations;
  }

  /** Moves, grows or shrinks a reservation. If that doesn't fit, it changes nothing and says why. */
  change(reservation: Reservation, charge: Charge): Shortfall | undefined {
    const shortfall = this.shortfallFor(charge, reservation, []);
    if (!shortfall) reservation.charge = charge;
    return shortfall;
  }

  /** The most RAM to which a reservation could grow now. */
  mostRamFor(reservation: Reservation): number {
    const { device, pool } = reservation.charge;
    const accounts = pool === null ? [MACHINE, device] : [MACHINE];
    return Math.min(...accounts.map((account) => this.freeUnder(account, [reservation])));
  }

  /** The next loan to end so that a charge fits in place of `replaced`. None if ending all would not do. */
  loanInTheWay(charge: Charge, replaced?: Reservation): Reservation | undefined {
    const loans = this.reservations.filter(({ recall, isQuarantined }) => recall && !isQuarantined);
    const shortfall = this.shortfallFor(charge, replaced, []);
    if (!shortfall || this.shortfallFor(charge, replaced, loans)) return undefined;
    return loans.findLast((loan) => bytesUnder(shortfall.account ?? MACHINE, [loan.charge]) > 0);
  }

  release(reservation: Reservation): void {
    this.granted.delete(reservation);
  }

  /** Which holders must go for the rest to be within `limits`. Earlier ones in the list go first. */
  mustGo<Holder extends { reservations: readonly Reservation[] }>(
    holders: readonly Holder[],
    limits = this.limits(),
  ): Holder[] {
    const overdrawn = (gone: readonly Holder[]): string[] => {
      const charges = this.chargesWithout(gone.flatMap(({ reservations }) => reservations));
      return [...limits].flatMap(([account, { capacityBytes }]) =>
        bytesUnder(account, charges) > capacityBytes ? account : [],
      );
    };
    const going: Holder[] = [];
    for (const holder of holders) {
      const charges = holder.reservations.map(({ charge }) => charge);
      if (overdrawn(going).some((account) => bytesUnder(account, charges) > 0)) going.push(holder);
    }
    return going;
  }

  /** Why a charge doesn't fit in place of `replaced`, even with the `released` gone. */
  shortfallFor(
    charge: Charge,
    replaced: Reservation | undefined,
    released: readonly Reservation[],
  ): Shortfall | undefined {
    const held = this.chargesWithout(replaced ? [replaced, ...released] : released);
    return shortfallOf(this.limits(), held, [charge], replaced && [replaced.charge]);
  }

  /** For each claim, the first option that still fits, or its preferred option if none does. */
  private choose(claims: readonly Claim[], released: readonly Reservation[]): Charge[] {
    const [limits, held] = [this.limits(), this.chargesWithout(released)];
    const chosen: Charge[] = [];
    for (const { options } of claims) {
      chosen.push(
        options.find((option) => !shortfallOf(limits, held, [...chosen, option])) ?? at(options, 0),
      );
    }
    return chosen;
  }

  private chargesWithout(released: readonly Reservation[]): Charge[] {
    return this.reservations
      .filter((reservation) => !released.includes(reservation))
      .map(({ charge }) => charge);
  }
}
