//! The scheduler under a virtual clock: no threads, no sleeping, and the same result every time.

mod invariants;
mod remote;
mod simulation;
mod waiting;
