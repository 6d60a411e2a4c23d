//! Copies a pool while decisions go on, and builds one from the copy.
//!
//! Validating the word after a long read could fail for ever. But under the settlement lock an entry
//! only changes when the next cycle overwrites it, and its batch has expired by then. So the copy
//! validates its start alone, and then drops the batches that `head` shows may have been overwritten.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use super::{Batch, Pool, SlidingLog};
use crate::algorithm::OTHER_ALGORITHM;
use crate::algorithm::saved::{SavedState, get_time_left};
use crate::state::{ObservedState, UpdateError};

impl Pool {
    /// Batches that have expired are kept, since a longer period would count them.
    pub(super) fn save_batches(
        &self,
        observed: &ObservedState<'_>,
        now: u64,
    ) -> Result<SavedState, UpdateError> {
        let snapshot = self.load_snapshot(observed.get_value());
        observed.validate_read()?;
        let first_index = (snapshot.get_base() + 1).max(self.get_capacity());
        let save_batch = |index| {
            let Batch { permits, expires_at } = snapshot.get_batch(index);
            (expires_at.wrapping_sub(now).cast_signed(), permits)
        };
        let mut batches: Vec<_> = (first_index..=snapshot.head).map(save_batch).collect();
        let dropped_count = (self.load_snapshot(0).get_base() + 1).saturating_sub(first_index);
        batches.drain(..dropped_count.min(batches.len() as u64) as usize);
        batches.retain(|(_, permits)| *permits > 0);
        let closed_until = self.min_due.load(Relaxed).max(self.debt_end.load(Relaxed));
        Ok(SavedState::SlidingWindow { closed_for: get_time_left(closed_until, now), batches })
    }
}

impl SlidingLog {
    pub(super) fn restore_pool(&self, saved: &SavedState, now: u64, is_key: bool) -> (u64, Pool) {
        let SavedState::SlidingWindow { closed_for, batches } = saved else {
            unreachable!("{OTHER_ALGORITHM}")
        };
        let restore_batch = |&(expires_in, permits): &(i64, u64)| Batch {
            permits,
            expires_at: now.saturating_add_signed(expires_in),
        };
        let batches: Vec<_> = batches.iter().map(restore_batch).collect();
        let (word, pool) = Pool::new(self.rate, now, &batches, is_key);
        pool.min_due
            .store(if *closed_for == 0 { 0 } else { now.saturating_add(*closed_for) }, Relaxed);
        (word, pool)
    }
}
