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
use crate::state::{AtomicState, ObservedState, UpdateError, back_off};
use crate::sync::{AtomicU64, const_fn};

/// The spin hints of a backoff. An untimed grant takes a third of the time of a timed one.
pub const UNTIMED_BACKOFF: u32 = 12;

/// What lies beside a bucket's word. Both are loaded after the word, and whoever relied on them
/// swapped the word after that. So the word's own ordering makes them as new as it needs.
pub struct BlockState {
    /// 0 until the first block.
    end: AtomicU64,
    floor: AtomicU64,
}

impl BlockState {
    const_fn! {
        pub const fn new() -> Self {
            Self { end: AtomicU64::new(0), floor: AtomicU64::new(0) }
        }
    }
}

/// What the block did for a request.
pub enum BlockOutcome {
    /// The charge starts at this position.
    Granted {
        start: u64,
    },
    /// The word is inside the block, which has no room for the request.
    Exhausted,
    Conflict,
    Outside,
}

/// A bucket's current block.
#[derive(Clone, Copy)]
pub struct Block<'a> {
    pub state: &'a BlockState,
    pub gcra: &'a Gcra,
}

impl Block<'_> {
    /// Pairs with the swap in `replace_end`, so that the store's ID is visible.
    #[inline(always)]
    fn load_end(self) -> u64 {
        self.state.end.load(Acquire)
    }

    /// The word after an untimed grant of `permits`, if the block that ends at `end` has room.
    #[inline(always)]
    fn find_room(self, word: u64, end: u64, permits: u64) -> Option<u64> {
        // The sum does not overflow, since a word and a permit's cost are each below 2^63.
        let cost = if permits == 1 {
            self.gcra.scale.interval
        } else {
            self.gcra.get_cost(permits).min(end)
        };
        (word + cost < end && word >= self.state.floor.load(Relaxed)).then_some(word + cost)
    }

    #[inline(always)]
    pub fn has_room(self, word: u64, permits: u64) -> bool {
        self.find_room(word, self.load_end(), permits).is_some()
    }

    /// How many positions of the block `word` has used, if it is inside.
    #[inline]
    pub fn get_used_length(self, word: u64) -> Option<u64> {
        let room = self.load_end().checked_sub(word).filter(|room| *room > 0)?;
        self.gcra.get_block_length().checked_sub(room)
    }

    /// Step 1, for a `word` that a grant of `permits` has just left, and any past timestamp `now`.
    #[inline(always)]
    pub fn open_next(self, word: u64, permits: u64, now: u64) {
        if self.gcra.opens_block(permits) {
            self.replace_end(word, now);
        }
    }

    #[inline(never)]
    fn replace_end(self, word: u64, now: u64) {
        let (BlockState { end, floor }, gcra) = (self.state, self.gcra);
        let (last_end, next_end) = (end.load(Relaxed), word + gcra.get_block_length());
        if word >= last_end.max(floor.load(Relaxed))
            && next_end <= gcra.get_position(now) + gcra.burst_tolerance
        {
            // A failure means that another thread has opened one.
            let _ = end.compare_exchange(last_end, next_end, Release, Relaxed);
        }
    }

    /// Step 2: one attempt.
    #[inline(always)]
    pub fn attempt_grant(self, observed: &mut ObservedState<'_>, permits: u64) -> BlockOutcome {
        let (word, end) = (observed.get_value(), self.load_end());
        match self.find_room(word, end, permits) {
            Some(next) if observed.swap_state(next).is_ok() => {
                BlockOutcome::Granted { start: word }
            }
            Some(_) => BlockOutcome::Conflict,
            None if word < end && end - word <= self.gcra.get_block_length() => {
                BlockOutcome::Exhausted
            }
            None => BlockOutcome::Outside,
        }
    }

    /// Step 2 after a conflict. Returns where the charge starts, unless the block runs out.
    #[cold]
    #[inline(never)]
    pub fn retry_grant(self, word: &AtomicState, permits: u64) -> Option<u64> {
        back_off(UNTIMED_BACKOFF);
        loop {
            match self.attempt_grant(&mut word.load_state().ok()?, permits) {
                BlockOutcome::Granted { start } => return Some(start),
                BlockOutcome::Conflict => {}
                BlockOutcome::Exhausted | BlockOutcome::Outside => return None,
            }
        }
    }

    /// Step 3, for a timestamp `now` from after the load of `word`.
    #[inline]
    pub fn add_untimed_charge(self, word: u64, now: u64) -> u64 {
        self.get_used_length(word).map_or(word, |used| word.max(self.gcra.get_position(now) + used))
    }

    /// Step 3 as a write of its own. Returns the time by which no overcharge is left, or 0.
    pub fn write_untimed_charge(
        self,
        observed: &mut ObservedState<'_>,
        now: u64,
    ) -> Result<u64, UpdateError> {
        let word = observed.get_value();
        match self.add_untimed_charge(word, now) {
            charged if charged == word => Ok(0),
            charged => observed
                .swap_state(charged)
                .map(|()| now + self.gcra.get_added_time(word, charged, now)),
        }
    }

    /// Before a refund lowers `word`. The caller holds the settlement lock.
    pub fn raise_floor(self, word: u64) {
        if self.gcra.get_block_length() > 0 {
            self.state.floor.fetch_max(word, Relaxed);
        }
    }
}
