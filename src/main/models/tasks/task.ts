import { z } from 'zod';
import * as registry from './registry.ts';

type Schema = (typeof registry)[keyof typeof registry];

/** A graph's task: how its input is prepared, and how its outputs are read. */
export const manifestTaskSchema = z.discriminatedUnion(
  'name',
  Object.values(registry) as [Schema, ...Schema[]],
);
export type ManifestTask = z.infer<typeof manifestTaskSchema>;
export type TaskNamed<Name extends string> = Extract<ManifestTask, { name: Name }>;
