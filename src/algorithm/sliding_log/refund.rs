//! How a window's permits are removed in place. The caller holds the settlement lock.
//!
//! Permits come from the first batch that expires no earlier than the grant. That is its own, or
//! one with an earlier expiry than the batch that the grant joined, which errs towards refusing.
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

use alloc::boxed::Box;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::layout::OPEN;
use super::pool::{Pool, Snapshot, get_circular};
use crate::algorithm::{Edit, RefundOutcome};
use crate::state::{ObservedState, UpdateError};
use crate::sync::AtomicU64;

/// A smaller pool is one segment.
const MIN_DIVIDED_CAPACITY: u64 = 32;

/// What refunds have added to a pool. Only the holder of the settlement lock writes it.
pub(super) struct Credits {
    /// Segments from this one on have no credit, whatever an earlier cycle has left in `amounts`.
    end: AtomicU64,
    last_time: AtomicU64,
    /// Circular, with room for twice the pool's segments.
    amounts: Box<[AtomicU64]>,
    emptied_count: AtomicU64,
    /// With more empty batches, a decision could find the pool full. 0 if there is no limit.
    max_empty_count: u32,
    segment_shift: u32,
}

impl Credits {
    pub fn new(capacity: u64, max_empty_count: Option<u64>) -> Self {
        let segment_shift = if capacity < MIN_DIVIDED_CAPACITY { 63 } else { capacity.ilog2() / 2 };
        Self {
            end: AtomicU64::new(0),
            last_time: AtomicU64::new(0),
            amounts: (0..(2 * capacity) >> segment_shift).map(|_| AtomicU64::new(0)).collect(),
            emptied_count: AtomicU64::new(0),
            max_empty_count: max_empty_count.map_or(0, |count| count as u32),
            segment_shift,
        }
    }

    pub fn get_heap_bytes(&self) -> usize {
        size_of_val(&*self.amounts)
    }

    #[inline(always)]
    fn get_amount(&self, segment: u64) -> &AtomicU64 {
        get_circular(&self.amounts, segment)
    }

    /// What to add to the total of the entry at `index`.
    #[inline(always)]
    pub fn get_credit(&self, index: u64) -> u64 {
        let segment = index >> self.segment_shift;
        // Both pair with the stores in `raise_totals`.
        if segment < self.end.load(Acquire) { self.get_amount(segment).load(Acquire) } else { 0 }
    }

    /// The time of the last refund whose raise the caller has loaded, or of a later one.
    #[inline(always)]
    pub fn get_last_time(&self) -> u64 {
        // Relaxed: each raise releases it.
        self.last_time.load(Relaxed)
    }
}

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
