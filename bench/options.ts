/** What the command line says, for every part of the benchmark. */
export interface Options {
  readonly threads: number;
  readonly rounds: number;
  readonly isHeldToAvx2: boolean;
  /** The path of ik_llama.cpp's `llama-batched-bench`. */
  readonly ikLlama: string | undefined;
}
