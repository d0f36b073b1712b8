// The published models that Stagecoach suggests, from resources/catalogue.json.
import { z } from 'zod';
import { StagecoachError } from '../../../shared/errors.ts';
import { Program } from '../../programs/program.ts';
import type { Outline } from '../outline.ts';

export const listingSchema = z.strictObject({
  /** What to give to `add`. */
  source: z.string(),
  /** What `add` calls it, where its file is named otherwise than its repository. */
  name: z.string().optional(),
  title: z.string(),
  maker: z.string(),
  licence: z.string(),
  download_bytes: z.int().positive(),
  /** About the size of its `mmproj`, which is fetched and stored as well. */
  tower_bytes: z.int().positive().optional(),
  /** Of the models that suit a PC, the one with the highest is its starter. */
  starter_rank: z.int().optional(),
  /** Whether Stagecoach has been seen to answer well with these very weights. */
  has_been_run: z.boolean().default(false),
  /** Of the model's config.json, the settings that sizes depend on. */
  config: z.unknown(),
});

export interface Offer extends Omit<z.infer<typeof listingSchema>, 'config'>, Outline {
  /** What `add` calls it. */
  readonly name: string;
}

let offers: Promise<readonly Offer[]> | undefined;

/** The smallest first. They are outlined only once, unless that fails. */
export function readCatalogue(): Promise<readonly Offer[]> {
  return (offers ??= outlineAll().catch((error: unknown) => {
    offers = undefined;
    throw error;
  }));
}

async function outlineAll(): Promise<Offer[]> {
  const program = new Program<object, null, Offer>({
    entry: 'models/catalogue/main.js',
    heapMib: 512,
    isOffline: true,
    died: (how) =>
      new StagecoachError('internal_error', `Working out the catalogue ${how}`, 'Try again.'),
  });
  try {
    const outlined: Offer[] = [];
    await program.ask({}, undefined, (offer) => outlined.push(offer));
    return outlined;
  } finally {
    await program.close();
  }
}
