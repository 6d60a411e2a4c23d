//! What an algorithm reports of its state.

use core::time::Duration;

use super::rescale_amount;
use crate::outcome::{Denied, NEVER, Status};
use crate::rate::Rate;

/// When a request could be served.
#[derive(Clone, Copy, Default)]
pub struct ReadyTime {
    pub ready_at: u64,
    /// Until then, a bounded queue has no room for the request.
    pub admitted_at: u64,
}

impl ReadyTime {
    #[inline]
    pub const fn new(ready_at: u64) -> Self {
        Self { ready_at, admitted_at: 0 }
    }

    /// The time at which both `self` and `other` hold.
    #[inline]
    pub fn merge_with(self, other: Self) -> Self {
        Self {
            ready_at: self.ready_at.max(other.ready_at),
            admitted_at: self.admitted_at.max(other.admitted_at),
        }
    }

    /// The wait from `now`, or the refusal if it is longer than `max_wait`.
    #[inline]
    pub fn check_wait(self, now: u64, max_wait: u64) -> Result<u64, Denied> {
        let wait = self.ready_at.saturating_sub(now);
        if self.ready_at == NEVER {
            Err(Denied::FOREVER)
        } else if wait > max_wait || self.admitted_at > now {
            Err(Denied { wait })
        } else {
            Ok(wait)
        }
    }
}

/// [`Status`], with times on the timeline.
#[derive(Clone, Copy)]
pub struct QuotaStatus {
    pub now: u64,
    pub limit: u64,
    pub remaining: u64,
    /// From when the state is as good as unused.
    pub reset_at: u64,
}

impl QuotaStatus {
    /// Of two with the same permits left, the one that recovers later is tighter.
    pub fn is_tighter_than(&self, other: &Self) -> bool {
        let get_rank =
            |status: &Self| (status.remaining, !status.reset_at.saturating_sub(status.now));
        get_rank(self) < get_rank(other)
    }

    /// The status while nothing is granted before `paused_until`.
    #[inline]
    pub fn apply_pause(self, paused_until: u64) -> Self {
        let remaining = if paused_until > self.now { 0 } else { self.remaining };
        Self { remaining, reset_at: self.reset_at.max(paused_until), ..self }
    }

    /// The status of two limits that both apply.
    pub fn merge_with(self, other: Self) -> Self {
        let is_tighter = other.is_tighter_than(&self);
        Self {
            reset_at: self.reset_at.max(other.reset_at),
            ..if is_tighter { other } else { self }
        }
    }

    pub fn to_status(self) -> Status {
        let reset_after = Duration::from_nanos(self.reset_at.saturating_sub(self.now));
        Status { limit: self.limit, remaining: self.remaining, reset_after }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum BurstKind {
    /// A request must fit in the burst, which is earned back evenly.
    Bucket,
    /// A request must fit in the burst, which returns a period after it was granted.
    Window,
    /// A request may have any size, and the next caller pays for it.
    Pacer,
}

/// How much one member can grant at once, which is its status's `limit`, and how it earns that.
#[derive(Clone, Copy)]
pub struct Burst {
    pub kind: BurstKind,
    pub rate: Rate,
    pub status: QuotaStatus,
}

impl Burst {
    pub fn get_earning_time(&self, permits: u64) -> u64 {
        rescale_amount(permits, self.rate.count, self.rate.period)
    }

    pub fn get_earned_permits(&self, duration: u64) -> u64 {
        rescale_amount(duration, self.rate.period, self.rate.count)
    }
}

/// An upper bound on a state's use: at most `permits` are in use, and none after `repaid_at`.
#[derive(Clone, Copy, Default, Debug, PartialEq)]
pub struct Debt {
    pub permits: u64,
    pub repaid_at: u64,
}

impl Debt {
    /// A bound on both debts, from `now` on.
    pub fn merge_with(self, other: Self, now: u64) -> Self {
        let permits = [self, other].map(|debt| if debt.repaid_at > now { debt.permits } else { 0 });
        Self { permits: permits[0].max(permits[1]), repaid_at: self.repaid_at.max(other.repaid_at) }
    }
}

/// What a state has left, in terms that every algorithm can start from.
#[derive(Clone, Copy)]
pub struct Balance {
    /// The single requests that would pass at `at`. That is now or, in debt, when it is repaid.
    pub permits: u64,
    pub at: u64,
    /// How many more there would be if it were unused.
    pub used_permits: u64,
}
