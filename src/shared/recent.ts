/** A map that keeps only the values that were last asked for. */
export class Recent<Value> {
  private readonly byKey = new Map<string, Value>();

  constructor(
    private readonly most: number,
    /** For a value that makes way. */
    private readonly dispose?: (value: Value) => void,
  ) {}

  get(key: string): Value | undefined {
    const value = this.byKey.get(key);
    return value === undefined ? undefined : this.set(key, value);
  }

  /** Does not count as asking for it. */
  peek(key: string): Value | undefined {
    return this.byKey.get(key);
  }

  values(): Iterable<Value> {
    return this.byKey.values();
  }

  set(key: string, value: Value): Value {
    this.byKey.delete(key);
    this.byKey.set(key, value);
    for (const [oldKey, old] of this.byKey) {
      if (this.byKey.size <= this.most) break;
      this.byKey.delete(oldKey);
      this.dispose?.(old);
    }
    return value;
  }

  delete(key: string): void {
    this.byKey.delete(key);
  }
}
