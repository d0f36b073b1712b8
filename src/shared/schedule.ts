import { z } from 'zod';

const DAY = '(mon|tue|wed|thu|fri|sat|sun)';
const TIME = '(([01]\\d|2[0-3]):[0-5]\\d|24:00)';

/** Weekly spans in local time. One that ends before it starts runs into the next day. */
export const scheduleSchema = z.array(
  z
    .string()
    .regex(new RegExp(`^${DAY}(-${DAY})? ${TIME}-${TIME}$`), 'expected "mon-fri 18:00-08:00"'),
);
