/** The most layers of a model that the requester holds, and that a lender does. */
export const HELD_LAYERS = { requester: 2, lender: 4 };

/** The requester holds a model of two layers alone, and needs both lenders for a longer one. */
export const LAYERS = { local: 2, split: 8, steady: 9, passing: 3 };

/** Never unloaded or killed, so that what a long-lived route or worker gathers can show. */
export const STEADY = 'steady';
/** Added and removed again and again. */
export const PASSING = 'passing';
export const SAMPLE = 'find-edges';
