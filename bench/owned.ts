export type Own = <Item extends { close(): Promise<unknown> }>(item: Item) => Item;

/** Closes all that `work` hands to `own`, the last first, however it ends. */
export async function owning<Result>(work: (own: Own) => Promise<Result>): Promise<Result> {
  const items: { close(): Promise<unknown> }[] = [];
  try {
    return await work((item) => {
      items.unshift(item);
      return item;
    });
  } finally {
    for (const item of items) await item.close();
  }
}
