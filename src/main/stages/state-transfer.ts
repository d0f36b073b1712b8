// Moves a sequence's state between two sets of stages that hold the same layers, however each is cut.
import { handedName, type StateRange } from '../../shared/decoder/hand-over.ts';
import { kvBytes, PREFILL_CHUNK_TOKENS } from '../../shared/decoder/state.ts';
import { raiseHeapLimit } from '../../shared/heap-limit.ts';
import { MIB } from '../../shared/sizes.ts';
import type { Tensor } from '../../shared/tensor.ts';
import { mapAhead } from '../../shared/waiting.ts';
import { markSpent } from './spent-buffers.ts';
import type { DecoderStage } from './stage.ts';

/**
 * Keys and values travel in pieces, so that one is read while another is written, and little memory is in use.
 * Each piece also costs a fixed time for each layer. This is in the manifest's float32; most workers keep half of it.
 */
const PIECE_BYTES = 16 * MIB;
const PIECES_AHEAD = 3;

export function withState(stages: readonly DecoderStage[]): DecoderStage[] {
  return stages.filter(({ layout }) => layout.state.length > 0);
}

/** Cuts a range into pieces. The first brings its snapshot, and the last the recurrent state. */
export function piecesOf(
  stages: readonly DecoderStage[],
  { sequence, position, length, snapshot }: StateRange,
): StateRange[] {
  const state = stages.flatMap(({ layout }) => layout.state);
  // A power of two fills our kernels' pages evenly.
  const fitting = 2 ** Math.floor(Math.log2(PIECE_BYTES / kvBytes(state, 1)));
  const most = Math.max(Math.min(fitting, PREFILL_CHUNK_TOKENS), 1);
  return Array.from({ length: Math.ceil(length / most) }, (_, index) => ({
    sequence,
    position: position + index * most,
    length: Math.min(most, length - index * most),
    recurrent: (index + 1) * most >= length,
    snapshot: index === 0 ? snapshot : undefined,
  }));
}

export async function readPiece(
  stages: readonly DecoderStage[],
  piece: StateRange,
  signal?: AbortSignal,
): Promise<Tensor[]> {
  const reads = withState(stages).map((stage) => stage.readState(piece, signal));
  return (await Promise.all(reads)).flat();
}

/** Each stage is sent its own layers' share. The tensors' memory is then used again. */
export async function writePiece(
  stages: readonly DecoderStage[],
  piece: StateRange,
  tensors: readonly Tensor[],
): Promise<void> {
  await Promise.all(
    withState(stages).map((stage) => {
      const names = new Set(stage.layout.state.map(handedName));
      return stage.writeState(
        piece,
        tensors.filter(({ name }) => names.has(name)),
      );
    }),
  );
  markSpent(tensors);
}

/** Copies a range of any length to the sequence `name` of other stages. One piece is read while another is written. */
export async function copyState(
  from: readonly DecoderStage[],
  range: StateRange,
  to: readonly DecoderStage[],
  name: string,
  signal?: AbortSignal,
): Promise<void> {
  // Each write must follow the one before.
  let written: Promise<unknown> = Promise.resolve();
  const lowerHeapLimit = raiseHeapLimit();
  await mapAhead(piecesOf(from, range), PIECES_AHEAD, (piece) => {
    const ready = Promise.all([readPiece(from, piece, signal), written]);
    return (written = ready.then(([tensors]) =>
      writePiece(to, { ...piece, sequence: name }, tensors),
    ));
  }).finally(lowerHeapLimit);
}
