//! The sliding window: a circular pool of *batches*, each the permits that share an expiry time.
//!
//! An entry holds a batch's expiry and the *total* of all permits up to it. A request for `n`
//! permits passes when the first batch whose total is within `count - n` of the newest has expired.
//! So neither time nor memory depends on a request's cost. Expiries never decrease along the pool:
//! a reservation appends a batch, and a grant with an earlier expiry joins the newest.
//!
//! | File | Has |
//! |---|---|
//! | `layout.rs` | the word's fields, and the tick |
//! | `pool.rs` | how batches are appended without a lock, and searched |
//! | `allowance.rs` | how grants in one tick share a search |
//! | `refund.rs`, `credits.rs`, `receipt.rs` | how permits are removed in place |
//! | `migration.rs` | the pool's successor after any other change |
//! | `saved.rs` | how a pool is copied while it is in use |

mod allowance;
mod credits;
mod layout;
mod migration;
mod pool;
pub mod receipt;
mod refund;
mod saved;

use core::sync::atomic::Ordering::Relaxed;

pub use layout::MAX_COUNT;
pub use pool::Pool;
use pool::{Batch, Fit};

use super::saved::SavedState;
use super::{
    Algorithm, Balance, BurstKind, Charge, Debt, Decision, Edit, Origin, QuotaStatus, ReadyTime,
    Refund, RefundOutcome, Request, Reservation, Times,
};
use crate::outcome::{Denied, NEVER};
use crate::rate::Rate;
use crate::state::{ObservedState, UpdateError};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlidingLog {
    pub rate: Rate,
}

impl Algorithm for SlidingLog {
    type State = Pool;
    type Ledger = ();

    fn create_state(&self, now: u64, origin: Origin) -> (u64, Pool) {
        match origin {
            Origin::Conversion { balance, is_key } => self.convert_balance(balance, now, is_key),
            Origin::Saved { state, is_key } => self.restore_pool(state, now, is_key),
            Origin::Key(Debt { permits: permits @ 1.., repaid_at }) if repaid_at > now => {
                let batch = Batch { permits: permits.min(self.rate.count), expires_at: repaid_at };
                Pool::new(self.rate, now, &[batch], true)
            }
            origin => Pool::new(self.rate, now, &[], origin.is_key()),
        }
    }

    #[inline(always)]
    fn try_reserve(
        &self,
        pool: &Pool,
        observed: &mut ObservedState<'_>,
        Times { now, .. }: Times,
        Request { permits, max_wait, not_before, .. }: Request,
        _: Option<&mut ()>,
    ) -> Result<Decision, UpdateError> {
        let Rate { count, period } = self.rate;
        if permits > count {
            return Ok(Err(Denied::FOREVER));
        }
        let word = observed.get_value();
        if let Some(next) = pool.allowance.advance_word(word, permits, count)
            && not_before <= now
            && pool.layout.get_expiry_time(word).wrapping_sub(now.saturating_add(period))
                < pool.layout.tick
        {
            observed.swap_state(next)?;
            return Ok(Ok(Reservation { due: now, delay: 0, receipt: receipt::pack_word(next) }));
        }
        let Fit { time: fit_time, spare_permits } =
            pool.load_snapshot(word).find_fit(permits, count, now);
        let (mut due, ready_at) = (now, fit_time.max(not_before));
        if ready_at > now {
            if let Err(denied) = pool.layout.check_end(ready_at).check_wait(now, max_wait) {
                return observed.validate_read().map(|()| Err(denied));
            }
            due = ready_at;
        }
        if !pool.add_permits(observed, permits, due, period, now)? {
            return Ok(Err(Denied::FOREVER));
        }
        if due == now {
            pool.allowance.record_grant(
                &pool.layout,
                [word, observed.get_value()],
                permits,
                spare_permits,
                count,
            );
        }
        let receipt = match pool.layout.get_expiry_time(observed.get_value()) - (due + period) {
            postponement if postponement >= pool.layout.tick => {
                receipt::pack_postponement(postponement)
            }
            _ => receipt::pack_word(observed.get_value()),
        };
        Ok(Ok(Reservation { due, delay: due - now, receipt }))
    }

    /// What fits is charged now, and the rest as reservations that fall due when it does.
    fn add_charge(
        &self,
        pool: &Pool,
        observed: &mut ObservedState<'_>,
        times: Times,
        Charge { permits, .. }: Charge,
        _: &mut (),
    ) -> Result<u64, UpdateError> {
        let (word, count) = (observed.get_value(), self.rate.count);
        let charged_permits = match self.get_status(pool, word, times.now).remaining {
            0 if permits > count => permits - permits % count,
            0 => permits,
            remaining => remaining.min(permits),
        };
        // Of whole cycles, only the last one gets a batch.
        let last_permits = charged_permits.min(count);
        let earlier_permits = charged_permits - last_permits;
        let due =
            self.get_ready_time(pool, word, times.now, earlier_permits, last_permits).ready_at;
        if earlier_permits > 0 {
            observed.validate_read()?;
            pool.debt_end.fetch_max(due, Relaxed);
        }
        let not_before = due.min(pool.layout.last_due);
        let request = Request { not_before, ..Request::new(last_permits, NEVER) };
        let is_recorded = self.try_reserve(pool, observed, times, request, None)?.is_ok();
        if !is_recorded || not_before < due {
            // The word cannot hold the expiry.
            pool.min_due.fetch_max(due.saturating_add(self.rate.period), Relaxed);
        }
        Ok(charged_permits)
    }

    fn refund_charge(
        &self,
        pool: &Pool,
        observed: &mut ObservedState<'_>,
        now: u64,
        Refund { reservation: Reservation { due, receipt, .. }, returned_permits, .. }: Refund,
        _: &mut (),
        _: &dyn Fn() -> u64,
    ) -> Result<RefundOutcome, UpdateError> {
        let due = due.saturating_add(receipt::unpack_postponement(receipt));
        pool.remove_permits(observed, returned_permits, due, self.rate.period, now)
    }

    #[inline]
    fn get_ready_time(
        &self,
        pool: &Pool,
        word: u64,
        now: u64,
        queued_permits: u64,
        permits: u64,
    ) -> ReadyTime {
        let Rate { count, period } = self.rate;
        if permits > count {
            return ReadyTime::new(NEVER);
        }
        let rank = queued_permits.saturating_add(permits - 1);
        let (cycle_count, rank) =
            if rank < count { (0, rank) } else { (rank / count, rank % count) };
        let first_cycle = pool.load_snapshot(word).find_fit(rank + 1, count, now).time.max(now);
        pool.layout.check_end(first_cycle.saturating_add(cycle_count.saturating_mul(period)))
    }

    #[inline(always)]
    fn fits_now(&self, pool: &Pool, word: u64, now: u64, permits: u64) -> bool {
        let count = self.rate.count;
        permits <= count && pool.load_snapshot(word).find_fit(permits, count, now).time <= now
    }

    fn get_status(&self, pool: &Pool, word: u64, now: u64) -> QuotaStatus {
        let (snapshot, limit) = (pool.load_snapshot(word), self.rate.count);
        let used_permits = snapshot.count_live(now).filter(|_| now <= pool.layout.end);
        let remaining = used_permits.map_or(0, |used_permits| limit.saturating_sub(used_permits));
        QuotaStatus { now, limit, remaining, reset_at: snapshot.get_last_expiry() }
    }

    fn describe_burst(&self) -> (BurstKind, Rate) {
        (BurstKind::Window, self.rate)
    }

    fn count_later_permits(
        &self,
        pool: &Pool,
        word: u64,
        grant: Refund,
        _: &mut (),
    ) -> Option<u64> {
        let (Reservation { due, receipt, .. }, snapshot) =
            (grant.reservation, pool.load_snapshot(word));
        let expires_at = due
            .saturating_add(receipt::unpack_postponement(receipt))
            .saturating_add(self.rate.period);
        let index =
            snapshot.find_first_live(expires_at - 1).clamp(snapshot.get_base() + 1, snapshot.head);
        let (batch, total) = (snapshot.get_batch(index), snapshot.get_total(snapshot.head));
        let mut in_batch = batch.permits;
        if batch.expires_at < expires_at.saturating_add(pool.layout.tick) {
            let distance = receipt::measure_word(receipt, snapshot.get_word(index));
            let later_permits =
                distance.map_or(u64::MAX, |distance| pool.layout.unpack_cursor(distance));
            in_batch = in_batch.saturating_sub(grant.granted_permits).min(later_permits);
        }
        Some(total.saturating_sub(snapshot.get_total(index)) + in_batch)
    }

    fn get_debt(&self, pool: &Pool, word: u64, now: u64) -> Debt {
        let (snapshot, count) = (pool.load_snapshot(word), self.rate.count);
        let permits = snapshot.count_live(now).unwrap_or(count);
        Debt { permits, repaid_at: snapshot.get_last_expiry() }
    }

    fn get_balance(&self, pool: &Pool, word: u64, now: u64) -> Balance {
        let QuotaStatus { limit, remaining, reset_at, .. } = self.get_status(pool, word, now);
        // Expiries are rounded up to a tick.
        let last_due = reset_at.saturating_sub(self.rate.period + pool.layout.tick - 1);
        let at = if remaining == 0 { last_due.max(now) } else { now };
        Balance { permits: remaining, at, used_permits: limit - remaining }
    }

    fn save_state(
        &self,
        pool: &Pool,
        observed: &ObservedState<'_>,
        now: u64,
    ) -> Result<SavedState, UpdateError> {
        pool.save_batches(observed, now)
    }

    fn migrate_state(
        &self,
        pool: &Pool,
        word: u64,
        now: u64,
        next: &Self,
        edit: Edit,
    ) -> (u64, Pool) {
        self.migrate_pool(pool, word, now, next, edit)
    }

    fn get_heap_bytes(pool: &Pool) -> usize {
        pool.get_heap_bytes()
    }
}
