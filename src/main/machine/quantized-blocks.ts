export { isQuantized } from '../models/quantized-blocks.ts';
