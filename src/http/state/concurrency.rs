//! The requests in flight for each key of one rule. A key takes memory only while it has one.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::BuildHasher;
use std::sync::{Arc, Mutex, MutexGuard};

use crossbeam_utils::CachePadded;

use crate::KeyHasher;
use crate::sync::lock_mutex;

const STRIPE_COUNT: usize = 16;

/// About a million keys over all stripes, and more than one process has connections.
const MAX_STRIPE_KEYS: usize = 1 << 16;

type Counts = HashMap<u128, u64, KeyHasher>;

#[derive(Default)]
pub struct InFlightCounts {
    stripes: [CachePadded<Mutex<Counts>>; STRIPE_COUNT],
    hasher: KeyHasher,
}

/// One request in flight, until it is dropped.
pub struct InFlightRequest {
    counts: Arc<InFlightCounts>,
    key: u128,
}

impl InFlightCounts {
    fn lock_stripe(&self, key: u128) -> MutexGuard<'_, Counts> {
        lock_mutex(&self.stripes[self.hasher.hash_one(key) as usize % STRIPE_COUNT])
    }

    /// `None` if the key has `max_count` already, or is new and there is no room.
    pub fn try_start_request(
        self: &Arc<Self>,
        key: u128,
        max_count: u64,
    ) -> Option<InFlightRequest> {
        let mut counts = self.lock_stripe(key);
        let has_room = counts.len() < MAX_STRIPE_KEYS;
        match counts.entry(key) {
            Entry::Occupied(mut count) if *count.get() < max_count => *count.get_mut() += 1,
            Entry::Vacant(count) if has_room => _ = count.insert(1),
            _ => return None,
        }
        Some(InFlightRequest { counts: Arc::clone(self), key })
    }
}

impl Drop for InFlightRequest {
    fn drop(&mut self) {
        let mut counts = self.counts.lock_stripe(self.key);
        match counts.entry(self.key) {
            Entry::Occupied(mut count) if *count.get() > 1 => *count.get_mut() -= 1,
            Entry::Occupied(count) => _ = count.remove(),
            Entry::Vacant(_) => unreachable!("the key has this request"),
        }
        let length = counts.len();
        if counts.capacity() > 8 * length.max(64) {
            counts.shrink_to(2 * length);
        }
    }
}
