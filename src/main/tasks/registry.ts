// Each task that turns inputs into results in one go. `TaskRunner` runs them all.
export {};
