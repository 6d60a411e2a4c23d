//! How a window's permits are removed in place. The caller holds the settlement lock.
//!
//! Permits come from the first batch that expires no earlier than the grant's receipt says. That is
//! its own or, if the receipt is too coarse, an earlier one, which errs towards refusing.
//!
//! - From the open batch, one swap moves the cursor back.
//! - An entry's total cannot be lowered, since a late write would raise it again. Only differences
//!   of totals count, so the totals of all *earlier* entries are raised instead. A decision that
//!   sees some of that counts more permits as used than there are, and never fewer.
//! - The earlier entries of the same *segment* are raised one by one, and each earlier segment gets a
//!   *credit*. A segment is about the square root of the capacity, and so is the time.
//!
//! The permits that were ever granted with one expiry must not exceed the count, or a sealed word
//! would recur. So only a batch that no grant at this time can join is refunded by raising, and a
//! grant that has seen the refund counts from its time. Any other refund is a migration.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::credits::Credits;
use super::layout::OPEN;
use super::pool::{Pool, Snapshot};
use crate::algorithm::{Edit, RefundOutcome};
use crate::state::{ObservedState, UpdateError};

impl Snapshot<'_> {
    /// Removes `permits` from the entry at `index`, whose own total was loaded as `bound`.
    fn raise_totals(&self, index: u64, bound: u64, permits: u64, now: u64) {
        let credits @ Credits { end, segment_shift, .. } = &self.pool.credits;
        credits.last_time.store(now.max(credits.get_last_time()), Relaxed);
        // A snapshot from before the word's batch was written starts one entry earlier.
        let (first_index, segment) = (self.get_base() - 1, index >> segment_shift);
        for earlier_index in (first_index.max(segment << segment_shift)..index).rev() {
            // An entry of the next cycle is past `bound`.
            let raise = |total| (total < bound).then_some(total + permits);
            let _ = self.pool.get_entry(earlier_index).total.fetch_update(Release, Relaxed, raise);
        }
        for earlier_segment in (first_index >> segment_shift..segment).rev() {
            let credit = credits.get_credit(earlier_segment << segment_shift) + permits;
            credits.get_amount(earlier_segment).store(credit, Release);
        }
        end.store(segment.max(end.load(Relaxed)), Release);
    }

    /// Whether emptying another batch could leave too many. It counts them only now and then.
    fn has_too_many_empty_batches(&self, now: u64) -> bool {
        let Credits { emptied_count, max_empty_count, .. } = &self.pool.credits;
        let interval = u64::from(*max_empty_count / 2);
        let is_empty = |index: &u64| self.get_batch(*index).permits == 0;
        let live_indices = || self.find_first_live(now).max(self.get_base() + 1)..self.head;
        interval > 0
            && emptied_count.fetch_add(1, Relaxed) % interval == 0
            && live_indices().filter(is_empty).count() as u64 >= interval
    }
}

impl Pool {
    /// Removes `permits` of a grant that fell due at `due`.
    pub(super) fn remove_permits(
        &self,
        observed: &mut ObservedState<'_>,
        permits: u64,
        due: u64,
        period: u64,
        now: u64,
    ) -> Result<RefundOutcome, UpdateError> {
        let (word, expires_at) = (observed.get_value(), due.saturating_add(period));
        let snapshot = self.load_snapshot(word);
        if word & OPEN == 0 && snapshot.newest_permits > 0 {
            return self.seal_batch(observed).and(Err(UpdateError::Conflict));
        }
        let index = match snapshot.get_expiry_time(snapshot.head - 1) < expires_at {
            true => snapshot.head,
            false => snapshot.find_first_live(expires_at - 1).min(snapshot.head),
        };
        let (batch, bound) = (snapshot.get_batch(index), self.get_entry(index).total.load(Acquire));
        observed.validate_read()?;
        let is_in_pool = index > snapshot.get_base() && due >= self.min_refundable_due;
        if !is_in_pool || batch.expires_at < expires_at {
            return Ok(RefundOutcome::Unchanged);
        }
        if batch.expires_at == self.layout.get_expiry_time(word)
            && permits <= snapshot.newest_permits
        {
            let expiry = self.layout.unpack_expiry(word);
            self.allowance.clear_range();
            observed.swap_state(match permits == snapshot.newest_permits {
                true => snapshot.last_word,
                false => self.layout.advance_word(word, expiry, permits.wrapping_neg()),
            })?;
        } else if index < snapshot.head
            && batch.expires_at < now.saturating_add(period)
            && (permits < batch.permits
                || permits == batch.permits && !snapshot.has_too_many_empty_batches(now))
        {
            snapshot.raise_totals(index, bound, permits, now);
        } else {
            return Ok(RefundOutcome::NeedsMigration(Edit::RemovePermits { due, permits }));
        }
        Ok(RefundOutcome::Restored)
    }
}
