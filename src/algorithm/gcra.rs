//! The generic cell rate algorithm: the token bucket, the leaky bucket and Guava's bursty limiter.
//!
//! The word is the *theoretical arrival time* (TAT): the position on the timeline up to which
//! permits are spent. A grant moves it to `max(TAT, due) + cost`, and passes if that leaves it at
//! most `burst_tolerance` ahead of the due time.
//!
//! Invariant: for every time `s`, the charges that fall due at or after `s` total at most
//! `TAT - s`. With the test that each grant passes, that is the ceiling. `ledger.rs` shows that
//! refunds keep the invariant, and `bucket.rs` has the operations on the word.

use core::num::NonZeroU64;

use super::scale::{LAST_POSITION, Scale};
use super::{Balance, Debt, HORIZON, QuotaStatus, ReadyTime, rescale_amount};
use crate::error::Checked;
use crate::outcome::{NEVER, RECEIPT_BITS};
use crate::rate::Rate;

/// Due times are whole nanoseconds, so they can pass the exact position by this much.
const MAX_ROUNDING: u64 = 15;

/// A block of untimed grants is less than this many nanoseconds of refill, and at most this
/// fraction of the burst.
pub const MAX_BLOCK_NANOS: u64 = 50_000;
const MIN_BLOCKS_PER_BURST: u64 = 1_000;

/// With fewer grants, a block costs more than it saves.
const MIN_GRANTS_PER_BLOCK: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BucketKind {
    /// A request's own cost must fit in the burst.
    Token { burst: u64 },
    /// The next caller pays. At most `queue_capacity` permits wait, if that is not `u64::MAX`.
    Leaky { queue_capacity: u64 },
    /// The next caller pays, and up to `max_stored` nanoseconds of idle time are stored.
    Bursty { max_stored: u64 },
}

#[derive(Clone, Copy, Debug, Eq)]
pub struct Gcra {
    pub rate: Rate,
    pub kind: BucketKind,
    pub(super) scale: Scale,
    /// How far the TAT may be ahead of now when a request passes.
    pub(super) burst_tolerance: u64,
    /// The part of each permit's cost that must fit in the tolerance: all of it, or none.
    pub(super) prepaid_interval: u64,
    /// The largest request: the burst, or what can be paid off before the horizon.
    max_permits: NonZeroU64,
    /// A receipt is the unused tolerance's leading bits, after this many that are always 0. It is
    /// aligned left, since a tuple keeps only the high bits of each member's.
    receipt_shift: u32,
    /// The positions in a block of untimed grants, or 0 if the rate or the burst is too small.
    block_length: u32,
    /// The largest grant that opens a block.
    max_opening_permits: u32,
}

/// The other fields follow from these two.
impl PartialEq for Gcra {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        (self.rate, self.kind) == (other.rate, other.kind)
    }
}

impl Gcra {
    pub const fn new(rate: Rate, kind: BucketKind) -> Checked<Self> {
        let (count, period) = (rate.count as u128, rate.period as u128);
        // In permits times `period`.
        let storage = match kind {
            BucketKind::Token { burst } => burst as u128 * period,
            BucketKind::Leaky { .. } => 0,
            BucketKind::Bursty { max_stored } => max_stored as u128 * count,
        };
        let scale = match Scale::new(rate, storage.div_ceil(period) as u64) {
            Ok(scale) => scale,
            Err(cause) => return Err(cause),
        };
        let (burst_tolerance, prepaid_interval, max_permits) = match kind {
            BucketKind::Token { burst } => (burst * scale.interval, scale.interval, burst),
            _ => {
                let tolerance = storage * scale.interval as u128 / period;
                (tolerance as u64, 0, (HORIZON as u128 * count / period) as u64)
            }
        };
        let Some(max_permits) = NonZeroU64::new(max_permits) else {
            return Err("the burst is 0, and must be at least 1");
        };
        let receipt_shift = (burst_tolerance + MAX_ROUNDING).leading_zeros();
        let (by_time, by_burst) =
            (scale.get_position(MAX_BLOCK_NANOS - 2), burst_tolerance / MIN_BLOCKS_PER_BURST);
        let block_length = if by_time < by_burst { by_time } else { by_burst };
        let max_opening_permits = (block_length / scale.interval / MIN_GRANTS_PER_BLOCK) as u32;
        Ok(Self {
            block_length: if max_opening_permits == 0 { 0 } else { block_length as u32 },
            max_opening_permits,
            rate,
            kind,
            scale,
            burst_tolerance,
            prepaid_interval,
            max_permits,
            receipt_shift,
        })
    }

    #[inline(always)]
    pub fn is_prepaid(&self) -> bool {
        self.prepaid_interval != 0
    }

    #[inline]
    pub fn get_queue_capacity(&self) -> Option<u64> {
        let BucketKind::Leaky { queue_capacity } = self.kind else { return None };
        (queue_capacity != u64::MAX).then_some(queue_capacity)
    }

    #[inline(always)]
    pub fn get_block_length(&self) -> u64 {
        self.block_length.into()
    }

    /// Whether a block would hold enough grants of this size to pay.
    #[inline(always)]
    pub fn opens_block(&self, permits: u64) -> bool {
        permits <= u64::from(self.max_opening_permits)
    }

    #[inline]
    pub fn get_max_permits(&self) -> u64 {
        self.max_permits.get()
    }

    /// The position at `time`, or at the end of the timeline if that is earlier.
    #[inline]
    pub fn get_position(&self, time: u64) -> u64 {
        self.scale.get_position(time.min(self.scale.end))
    }

    /// When a bucket with this TAT is full again.
    #[inline]
    pub fn get_reset_time(&self, arrival_time: u64) -> u64 {
        self.scale.get_time(arrival_time)
    }

    /// How much longer the bucket takes to fill from `now` on, with its TAT `raised`.
    #[inline]
    pub fn get_added_time(&self, arrival_time: u64, raised: u64, now: u64) -> u64 {
        match raised.saturating_sub(arrival_time.max(self.get_position(now))) {
            0 => 0,
            added => self.scale.get_time(added),
        }
    }

    /// When a bucket that is empty at `time` is full again.
    pub fn get_refill_time(&self, time: u64) -> u64 {
        self.get_reset_time(self.get_position(time) + self.burst_tolerance)
    }

    #[inline]
    pub(super) fn get_cost(&self, permits: u64) -> u64 {
        permits.saturating_mul(self.scale.interval)
    }

    #[inline(always)]
    pub(super) fn pack_receipt(&self, unused: u64) -> u32 {
        debug_assert!(unused <= self.burst_tolerance + MAX_ROUNDING);
        (unused << self.receipt_shift >> (u64::BITS - RECEIPT_BITS)) as u32
    }

    /// The most unused tolerance that has this receipt.
    pub(super) fn unpack_receipt(&self, receipt: u32) -> u64 {
        (u64::from(receipt) << (u64::BITS - RECEIPT_BITS) | u64::MAX >> RECEIPT_BITS)
            >> self.receipt_shift
    }

    /// When `upfront_cost` fits in the tolerance after `arrival_time`.
    #[inline(always)]
    fn get_fit_time(&self, arrival_time: u64, upfront_cost: u64) -> u64 {
        let position = arrival_time.saturating_add(upfront_cost);
        self.scale.get_time(position.saturating_sub(self.burst_tolerance))
    }

    #[inline]
    pub(super) fn compute_ready_time(
        &self,
        arrival_time: u64,
        permits: u64,
        upfront_cost: u64,
    ) -> ReadyTime {
        let next = arrival_time.saturating_add(self.get_cost(permits));
        if permits > self.max_permits.get() || next > LAST_POSITION {
            return ReadyTime::new(NEVER);
        }
        let ready_at = self.get_fit_time(arrival_time, upfront_cost);
        let Some(capacity) = self.get_queue_capacity() else {
            return ReadyTime::new(ready_at);
        };
        // One more permit is at the outlet.
        let admitted_at = self.scale.get_time(next.saturating_sub(self.get_cost(capacity + 1)));
        ReadyTime { ready_at, admitted_at: admitted_at.min(ready_at) }
    }

    /// What `amount` stored positions become under `next`. A token bucket keeps its permits, and
    /// Guava keeps the share of its store.
    pub(super) fn convert_stored_amount(&self, amount: u64, next: &Self) -> u64 {
        if self.is_prepaid() {
            rescale_amount(amount, self.scale.interval, next.scale.interval)
        } else {
            rescale_amount(amount, self.burst_tolerance, next.burst_tolerance)
        }
    }

    /// The TAT under `next`. Stored permits are converted, and debt keeps its due time.
    pub fn convert_arrival_time(&self, arrival_time: u64, now: u64, next: &Self) -> u64 {
        if self.is_prepaid() != next.is_prepaid() {
            return next.convert_balance(self.compute_balance(arrival_time, now));
        }
        let backlog = arrival_time.saturating_sub(self.get_position(now));
        let (empty_at, stored) = match self.burst_tolerance.checked_sub(backlog) {
            Some(stored) => (now, self.convert_stored_amount(stored, next)),
            None => (self.get_fit_time(arrival_time, 0), 0),
        };
        if empty_at > next.scale.end {
            return LAST_POSITION;
        }
        next.get_position(empty_at) + next.burst_tolerance.saturating_sub(stored)
    }

    pub(super) fn compute_balance(&self, arrival_time: u64, now: u64) -> Balance {
        let QuotaStatus { limit, remaining, .. } = self.compute_status(arrival_time, now);
        Balance {
            permits: remaining.max(u64::from(!self.is_prepaid())),
            at: self.get_fit_time(arrival_time, 0).max(now),
            used_permits: limit - remaining,
        }
    }

    /// The TAT that leaves this balance, or the whole burst if that is less.
    pub(super) fn convert_balance(&self, balance: Balance) -> u64 {
        if balance.at > self.scale.end {
            return LAST_POSITION;
        }
        // Where the next caller pays, one permit passes with nothing stored.
        let capacity = self.burst_tolerance + self.scale.interval - self.prepaid_interval;
        let backlog = capacity.saturating_sub(self.get_cost(balance.permits));
        self.get_position(balance.at).saturating_add(backlog).min(LAST_POSITION)
    }

    /// The TAT of a key with this debt.
    #[inline]
    pub fn get_initial_arrival_time(&self, now: u64, debt: Debt) -> u64 {
        let repaid = if debt.repaid_at > self.scale.end {
            LAST_POSITION
        } else {
            self.get_position(debt.repaid_at)
        };
        repaid.min(self.get_position(now).saturating_add(self.get_cost(debt.permits)))
    }

    #[inline]
    pub fn compute_status(&self, arrival_time: u64, now: u64) -> QuotaStatus {
        let count_permits =
            |stored: u64| stored / self.scale.interval + u64::from(!self.is_prepaid());
        let backlog = arrival_time.saturating_sub(self.get_position(now));
        let stored = self.burst_tolerance.checked_sub(backlog).filter(|_| now <= self.scale.end);
        let limit = match self.kind {
            BucketKind::Token { burst } => burst,
            _ => count_permits(self.burst_tolerance),
        };
        let remaining = stored.map_or(0, count_permits);
        QuotaStatus { now, limit, remaining, reset_at: self.get_reset_time(arrival_time) }
    }

    pub fn compute_debt(&self, arrival_time: u64, now: u64) -> Debt {
        let permits =
            arrival_time.saturating_sub(self.get_position(now)).div_ceil(self.scale.interval);
        Debt { permits, repaid_at: self.get_reset_time(arrival_time) }
    }
}
