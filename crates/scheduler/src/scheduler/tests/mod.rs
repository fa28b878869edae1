//! The scheduler under a virtual clock: no threads, no sleeping, and the same result every time.

mod actors;
mod promises;
mod simulation;
mod waiting;
