//! A small number for each live thread, which the next new thread reuses after it exits.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sync::{AtomicU64, thread_local};

const WORD_COUNT: usize = if cfg!(atomic_limiter_loom) { 1 } else { 4 };

pub const MAX_THREAD_COUNT: usize = 64 * WORD_COUNT;

/// Neither is a valid index.
const UNASSIGNED: usize = usize::MAX;
const UNAVAILABLE: usize = usize::MAX - 1;

// A set bit is an index that a live thread owns.
#[cfg(not(atomic_limiter_loom))]
static CLAIMED: [AtomicU64; WORD_COUNT] = [const { AtomicU64::new(0) }; WORD_COUNT];
#[cfg(atomic_limiter_loom)]
loom::lazy_static!(static ref CLAIMED: std::sync::Arc<[AtomicU64; WORD_COUNT]> = std::sync::Arc::new([AtomicU64::new(0)]););

// Apart from its owner, so that reading it needs no check for a destructor.
thread_local!(static INDEX: Cell<usize> = const { Cell::new(UNASSIGNED) });
thread_local!(static OWNER: Cell<Option<IndexOwner>> = const { Cell::new(None) });

struct IndexOwner {
    index: usize,
    /// loom drops statics before the last thread's locals.
    #[cfg(atomic_limiter_loom)]
    claimed: std::sync::Arc<[AtomicU64; WORD_COUNT]>,
}

impl Drop for IndexOwner {
    fn drop(&mut self) {
        let _ = INDEX.try_with(|index| index.set(UNAVAILABLE));
        #[cfg(atomic_limiter_loom)]
        let claimed = &self.claimed;
        #[cfg(not(atomic_limiter_loom))]
        let claimed = &CLAIMED;
        // Pairs with the claim: the next owner sees what this one left in its caches.
        claimed[self.index / 64].fetch_sub(1 << (self.index % 64), Release);
    }
}

/// This thread's index, or a number past [`MAX_THREAD_COUNT`] if it has none.
#[inline(always)]
pub fn get_thread_index() -> usize {
    INDEX.with(Cell::get)
}

/// As [`get_thread_index`], but claims one on the thread's first call.
pub fn claim_thread_index() -> usize {
    if get_thread_index() == UNASSIGNED {
        let claimed_index = OWNER.try_with(|owner| {
            let index = CLAIMED.iter().enumerate().find_map(|(word_index, word)| {
                // Sets the lowest clear bit.
                let previous = word
                    .fetch_update(Acquire, Relaxed, |bits| Some(bits | bits.checked_add(1)?))
                    .ok()?;
                Some(64 * word_index + previous.trailing_ones() as usize)
            })?;
            owner.set(Some(IndexOwner {
                index,
                #[cfg(atomic_limiter_loom)]
                claimed: CLAIMED.clone(),
            }));
            Some(index)
        });
        INDEX.with(|index| index.set(claimed_index.ok().flatten().unwrap_or(UNAVAILABLE)));
    }
    get_thread_index()
}
