declare module '@echogarden/espeak-ng-emscripten' {
  interface Espeak {
    /** 0 if there is such a voice. */
    set_voice(name: string): number;
    /** A C string, which the caller frees. Its clauses are joined by " | ". */
    text_to_phonemes(text: string, inIpa: 0 | 1): { ptr: number };
  }
  export default function create(): Promise<{
    eSpeakNGWorker: new () => Espeak;
    HEAPU8: Uint8Array;
    _free(pointer: number): void;
  }>;
}
