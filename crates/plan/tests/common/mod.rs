//! What the tests share.

use feedline_plan::{Last, Order, Plan};

/// A full shuffle, for rank 0.
pub fn plan(samples: u64, batch_size: u64, world_size: u64, last: Last) -> Plan {
    Plan {
        samples,
        order: Order::Full,
        weights: None,
        seed: 7,
        batch_size,
        rank: 0,
        world_size,
        last,
    }
}
