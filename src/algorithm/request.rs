//! What is asked of an algorithm: a reservation, a settlement or an edit.

use core::ops::RangeInclusive;

use super::ReadyTime;
use crate::outcome::UNTIMED;

/// An algorithm is never given a request for no permits.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub permits: u64,
    pub max_wait: u64,
    /// The permits fall due no earlier, because of a pause or of another limit.
    pub not_before: u64,
    /// A time to decide at, in place of a new reading of the clock.
    pub as_of: Option<u64>,
    /// Whether an attempt at this request has lost a race.
    pub had_conflict: bool,
    /// Whether a grant may open a [block](block) of untimed grants.
    pub opens_blocks: bool,
    pub kind: RequestKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RequestKind {
    Plain,
    /// It gets only what as many single requests would get, even where the next caller pays.
    Divisible,
    /// A wait queue makes it for its head.
    Waiter,
    /// The same for a chunk of bytes, which may wait although a leaky bucket's queue is full.
    Transfer,
}

impl Request {
    #[inline(always)]
    pub const fn new(permits: u64, max_wait: u64) -> Self {
        Self {
            permits,
            max_wait,
            not_before: 0,
            as_of: None,
            had_conflict: false,
            opens_blocks: false,
            kind: RequestKind::Plain,
        }
    }

    /// The request of a fast path that has not decided it.
    #[inline(always)]
    pub const fn retry(permits: u64, had_conflict: bool) -> Self {
        Self { had_conflict, ..Self::new(permits, 0) }
    }

    #[inline(always)]
    pub const fn divisible(permits: u64) -> Self {
        Self { kind: RequestKind::Divisible, ..Self::new(permits, 0) }
    }

    #[inline(always)]
    pub const fn is_divisible(&self) -> bool {
        matches!(self.kind, RequestKind::Divisible)
    }

    /// The request as one part of several, which all fall due `wait` after `now`.
    #[inline(always)]
    pub const fn delay_by(self, now: u64, wait: u64) -> Self {
        let not_before = if wait == 0 { 0 } else { now.saturating_add(wait) };
        Self { max_wait: wait, not_before, as_of: Some(now), ..self }
    }

    /// When the request can be served by a limit that is ready at `ready_time`.
    #[inline]
    pub fn restrict_ready_time(&self, ready_time: ReadyTime) -> ReadyTime {
        let admitted_at =
            if self.kind == RequestKind::Transfer { 0 } else { ready_time.admitted_at };
        ReadyTime { ready_at: ready_time.ready_at.max(self.not_before), admitted_at }
    }

    /// Whether the permits say it all, so that a fast path can decide it.
    #[inline(always)]
    pub const fn is_immediate(&self) -> bool {
        self.max_wait == 0 && self.not_before == 0 && !self.is_divisible()
    }

    #[inline(always)]
    pub fn get_time(&self, time: impl Fn() -> u64) -> u64 {
        match self.as_of {
            Some(now) => now,
            None => time(),
        }
    }
}

/// A charge that was made.
#[derive(Clone, Copy)]
pub struct Reservation {
    pub due: u64,
    pub delay: u64,
    pub receipt: u32,
}

impl Reservation {
    /// An untimed grant has no timestamp, and keeps the position that its charge started at.
    #[inline(always)]
    pub const fn untimed(start: u64) -> Self {
        Self { due: UNTIMED | start, delay: 0, receipt: 0 }
    }
}

/// A request to undo all or part of a reservation.
#[derive(Clone, Copy)]
pub struct Refund {
    pub reservation: Reservation,
    /// The store's settlement sequence number when the reservation was made.
    pub sequence: u64,
    pub granted_permits: u64,
    pub returned_permits: u64,
}

/// Permits that have been used already.
#[derive(Clone, Copy)]
pub struct Charge {
    pub permits: u64,
    /// The grant that they are an overrun of.
    pub reservation: Option<Reservation>,
}

/// What a refund did.
pub enum RefundOutcome {
    Unchanged,
    Restored,
    /// Only a migration with this edit can restore the permits.
    NeedsMigration(Edit),
}

/// A change of parameters, from the ones that it is recorded on.
pub struct Change {
    /// The word's last value.
    pub word: u64,
    pub changed_at: u64,
    /// A grant with one of these sequence numbers raced the change.
    pub sequences: RangeInclusive<u64>,
    pub keeps_grants: bool,
}

/// What a migration changes, besides the parameters.
#[derive(Clone, Copy)]
pub enum Edit {
    None,
    RemovePermits {
        due: u64,
        permits: u64,
    },
    /// Cancels a warming-up period that has not started, if it has only these permits.
    RemovePeriod {
        start: u64,
        permits: u64,
        free_at: u64,
    },
    /// Starts as a new limiter. The store does that, and no algorithm is given it.
    Reset,
}
