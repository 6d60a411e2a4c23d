//! The result of one search of the pool, which serves the next grants of the same tick.
//!
//! A grant that joins the open batch, and finds room for an eighth of the count after its own
//! permits, stores the word that those would lead to. From any open word in that range, a request
//! that stays in it needs no entry: the room was there, and only grants, which move the word, use it.
//!
//! A word in the range must not come to stand for a higher total. The cursor cannot get round to it
//! under one expiry, whose permits never exceed the count. And an expiry only recurs after a refund
//! has emptied its batch, which follows the store, since it includes that grant, and clears it.

use core::sync::atomic::Ordering::Relaxed;

use super::layout::{Layout, OPEN};
use crate::sync::AtomicU64;

/// The last word of the range, or 0. Any value that was stored is true, so accesses are relaxed.
pub(super) struct Allowance(AtomicU64);

#[inline(always)]
const fn get_length(count: u64) -> u64 {
    count / 8
}

impl Allowance {
    pub fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    /// The word after `permits` more, if that and `word` are in the range.
    #[inline(always)]
    pub fn advance_word(&self, word: u64, permits: u64, count: u64) -> Option<u64> {
        let room = self.0.load(Relaxed).wrapping_sub(word) >> 1;
        (room <= get_length(count) && permits <= room && word & OPEN != 0)
            .then(|| word + 2 * permits)
    }

    /// After a grant of `permits` that swapped `previous` for `word`, and left `spare_permits`.
    #[inline(always)]
    pub fn record_grant(
        &self,
        layout: &Layout,
        [previous, word]: [u64; 2],
        permits: u64,
        spare_permits: u64,
        count: u64,
    ) {
        let last_word = word + 2 * get_length(count);
        if word == previous + 2 * permits
            && (permits..=spare_permits).contains(&get_length(count))
            && layout.unpack_expiry(last_word) == layout.unpack_expiry(word)
        {
            self.0.store(last_word, Relaxed);
        }
    }

    /// The swap of the word that follows releases this.
    pub fn clear_range(&self) {
        self.0.store(0, Relaxed);
    }
}
