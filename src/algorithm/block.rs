//! Untimed grants: a bucket reads the clock once for a *block* of permits, and keeps its ceiling.
//!
//! A block is the `block_length` positions before `end`.
//!
//! 1. After a timed grant, the block that starts at the word is opened if all of it fits in the
//!    burst. It still fits at any later time.
//! 2. A grant that stays inside the block adds its cost to the word, and reads no clock.
//! 3. Any other write that finds the word inside the block first charges the block's used part as of
//!    a timestamp taken after its load, which is the latest that those grants can have been made:
//!    `max(word, position + used)`. That overcharges by one block at most, and only a bucket that
//!    is within a block of full.
//!
//! `end` only moves when the word has passed it, so no untimed grant escapes step 3. A refund lowers
//! the word, and untimed grants could then bring it back to a value that a suspended caller has
//! loaded, with an old timestamp. So a refund first raises `floor` to the word, and no untimed
//! grant starts below `floor`. One that loaded the old `floor` was in progress during the refund,
//! and counts as made then.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::gcra::Gcra;
use crate::sync::{AtomicU64, const_fn};

pub struct Block {
    /// 0 until the first block.
    end: AtomicU64,
    floor: AtomicU64,
}

// `end` and `floor` are loaded after the word, and whoever relied on them swapped the word after
// that. So the word's own ordering makes them at least as new as it needs.
impl Block {
    const_fn! {
        pub const fn new() -> Self {
            Self { end: AtomicU64::new(0), floor: AtomicU64::new(0) }
        }
    }

    /// Pairs with the swap in `open_block`, so that the store's ID is visible.
    #[inline(always)]
    pub fn load_end(&self) -> u64 {
        self.end.load(Acquire)
    }

    /// The word after an untimed grant of `permits`, if the block that ends at `end` has room.
    #[inline(always)]
    pub fn find_room(&self, gcra: &Gcra, word: u64, end: u64, permits: u64) -> Option<u64> {
        // The sum does not overflow, since a word and a permit's cost are each below 2^63.
        let cost = if permits == 1 { gcra.scale.interval } else { gcra.get_cost(permits).min(end) };
        let next = word + cost;
        (next < end && word >= self.floor.load(Relaxed)).then_some(next)
    }

    /// How many positions of the block `word` has used, if it is inside.
    #[inline]
    pub fn get_used_length(&self, gcra: &Gcra, word: u64) -> Option<u64> {
        let room = self.load_end().checked_sub(word).filter(|room| *room > 0)?;
        gcra.get_block_length().checked_sub(room)
    }

    /// Step 3, for a timestamp `now` from after the load of `word`.
    #[inline]
    pub fn add_untimed_charge(&self, gcra: &Gcra, word: u64, now: u64) -> u64 {
        self.get_used_length(gcra, word)
            .map_or(word, |used| word.max(gcra.get_position(now) + used))
    }

    /// Step 1, for a `word` that a grant has just left, and any timestamp `now` that has passed.
    #[inline(never)]
    pub fn open_block(&self, gcra: &Gcra, word: u64, now: u64) {
        let (end, next_end) = (self.end.load(Relaxed), word + gcra.get_block_length());
        if word >= end.max(self.floor.load(Relaxed))
            && next_end <= gcra.get_position(now) + gcra.burst_tolerance
        {
            // A failure means that another thread has opened one.
            let _ = self.end.compare_exchange(end, next_end, Release, Relaxed);
        }
    }

    /// Before a refund lowers `word`. The caller holds the settlement lock.
    pub fn raise_floor(&self, gcra: &Gcra, word: u64) {
        if gcra.get_block_length() > 0 {
            self.floor.fetch_max(word, Relaxed);
        }
    }
}
