/** What Windows tells of its sessions. It shows input only to programs in the same session. */
export interface Sessions {
  readonly ownId: number;
  readonly consoleId: () => number;
  readonly ownIdleSeconds: () => number | undefined;
  /** The sessions that somebody is signed in and connected to. Undefined if Windows won't say. */
  readonly active: () => Promise<readonly { id: number; isLocked: boolean }[] | undefined>;
}

/**
 * Makes the sensor `idleSeconds`. For a host that a service, SSH or another user started, a
 * session that is locked or signed out counts as away, and an open one can't be observed.
 */
export function sessionInput(
  sessions: Sessions,
  nowMs: () => number,
): () => Promise<number | undefined> {
  let lastPresenceMs = nowMs();
  return async () => {
    const { ownId } = sessions;
    // The usual case needs no call to the session service.
    const active =
      sessions.consoleId() === ownId ? [{ id: ownId, isLocked: false }] : await sessions.active();
    const isOwnActive = active?.some(({ id }) => id === ownId);
    if (!isOwnActive && active?.every(({ isLocked }) => isLocked))
      return (nowMs() - lastPresenceMs) / 1000;
    lastPresenceMs = nowMs();
    return isOwnActive ? sessions.ownIdleSeconds() : undefined;
  };
}
