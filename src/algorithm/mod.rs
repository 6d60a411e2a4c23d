//! Given this state and this time, what is granted?
//!
//! An algorithm is arithmetic on one atomic word and the state beside it. Each method is one
//! attempt on one observed value; `retry.rs` repeats it, and the store owns the clock and the locks. Times are
//! nanoseconds on the limiter's timeline.

// `no_std` and direct-only builds use a part of this interface, and these files have no `cfg`.
#![allow(dead_code)]

pub mod any;
pub mod block;
mod bucket;
pub mod fixed_window;
pub mod gcra;
mod inline;
pub mod ledger;
pub mod retry;
pub mod saved;
mod scale;
pub mod schedule;
pub mod sliding_log;
pub mod warm_up;

use core::ops::RangeInclusive;
use core::time::Duration;

pub use inline::InlineAlgorithm;
use saved::SavedState;

use crate::clock::WallClock;
use crate::outcome::{Denied, NEVER, Status, UNTIMED};
use crate::rate::{Rate, YEAR};
use crate::state::{ObservedState, UpdateError};

/// Every timeline reaches at least this far. Past its end, a limiter stays closed.
pub const HORIZON: u64 = 26 * YEAR;

/// The outcome of an attempt that reached a decision.
pub type Decision<T = Reservation> = Result<T, Denied>;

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

/// What a new state starts from.
#[derive(Clone, Copy)]
pub enum Origin<'a> {
    /// A limiter that is created now, with all the memory that it will need.
    Limiter,
    /// A key that has been idle but for this debt, and takes memory as it needs it.
    Key(Debt),
    /// A limiter or a key that had another algorithm.
    Conversion { balance: Balance, is_key: bool },
    /// A limiter or a key with this state, which is of the same algorithm and counts from now.
    Saved { state: &'a SavedState, is_key: bool },
}

impl Origin<'_> {
    pub const fn is_key(&self) -> bool {
        matches!(
            self,
            Self::Key(_) | Self::Conversion { is_key: true, .. } | Self::Saved { is_key: true, .. }
        )
    }
}

/// What an algorithm's settlements must know of each other. The store keeps it under a lock.
pub trait Ledger: Send + 'static {
    const EMPTY: Self;

    /// Until when an open grant can depend on this ledger.
    fn get_expiry(&self) -> u64 {
        0
    }

    fn get_heap_bytes(&self) -> usize {
        0
    }

    /// The part that a bucket uses.
    fn as_bucket_ledger(&mut self) -> Option<&mut ledger::BucketLedger> {
        None
    }
}

impl Ledger for () {
    const EMPTY: Self = ();
}

pub trait Algorithm: Copy + Send + Sync + 'static {
    /// What lies beside the word.
    type State: Send + Sync + 'static;
    type Ledger: Ledger;

    /// Whether an attempt after a conflict may use a timestamp from before its load.
    fn allows_early_timestamp(&self) -> bool {
        true
    }

    /// Returns the word's first value too.
    fn create_state(&self, now: u64, origin: Origin) -> (u64, Self::State);

    /// `started_at` is the call's first reading of the clock, and `now` its latest.
    fn try_reserve(
        &self,
        state: &Self::State,
        observed: &mut ObservedState<'_>,
        times: Times,
        request: Request,
        ledger: Option<&mut Self::Ledger>,
    ) -> Result<Decision, UpdateError>;

    /// Charges some of the permits whether or not they are available, and returns how many.
    fn add_charge(
        &self,
        state: &Self::State,
        observed: &mut ObservedState<'_>,
        times: Times,
        charge: Charge,
        ledger: &mut Self::Ledger,
    ) -> Result<u64, UpdateError>;

    /// `next_sequence` advances the store's settlement sequence, and returns its previous value.
    fn refund_charge(
        &self,
        state: &Self::State,
        observed: &mut ObservedState<'_>,
        now: u64,
        refund: Refund,
        ledger: &mut Self::Ledger,
        next_sequence: &dyn Fn() -> u64,
    ) -> Result<RefundOutcome, UpdateError>;

    /// When `permits` could be served after `queued_permits` others. With none queued, `now` may be
    /// 0. The caller validates the read, as for the next two methods.
    fn get_ready_time(
        &self,
        state: &Self::State,
        word: u64,
        now: u64,
        queued_permits: u64,
        permits: u64,
    ) -> ReadyTime;

    /// Whether `permits` would be granted at `now`. It is only a hint, which needs no validation.
    #[inline(always)]
    fn fits_now(&self, state: &Self::State, word: u64, now: u64, permits: u64) -> bool {
        self.get_ready_time(state, word, 0, 0, permits).ready_at <= now
    }

    fn get_status(&self, state: &Self::State, word: u64, now: u64) -> QuotaStatus;

    fn describe_burst(&self) -> (BurstKind, Rate);

    /// The permits that have been granted after `grant`, or more if the state cannot tell them from
    /// idle time. `None` if it shows nothing of them.
    fn count_later_permits(
        &self,
        state: &Self::State,
        word: u64,
        grant: Refund,
        ledger: &mut Self::Ledger,
    ) -> Option<u64>;

    fn get_debt(&self, state: &Self::State, word: u64, now: u64) -> Debt;

    fn get_balance(&self, state: &Self::State, word: u64, now: u64) -> Balance;

    /// The state, with times that count from `now`. The caller holds the settlement lock.
    fn save_state(
        &self,
        state: &Self::State,
        observed: &ObservedState<'_>,
        now: u64,
    ) -> Result<SavedState, UpdateError>;

    /// Builds what the retired `state` amounts to under `next`. Any number of threads may do so.
    fn migrate_state(
        &self,
        state: &Self::State,
        word: u64,
        now: u64,
        next: &Self,
        edit: Edit,
    ) -> (u64, Self::State);

    /// Whether grants under these parameters can be refunded under `next`.
    fn keeps_grants(&self, _next: &Self) -> bool {
        true
    }

    fn record_change(&self, _: &mut Self::Ledger, _: Change) {}

    /// Records that a request was refused at `now`, if this state could not have served it then.
    fn record_refusal(
        &self,
        _: &Self::State,
        _: &mut ObservedState<'_>,
        _now: u64,
    ) -> Result<(), UpdateError> {
        Ok(())
    }

    fn get_heap_bytes(_: &Self::State) -> usize {
        0
    }

    /// The algorithm for a limiter with this wall clock.
    #[inline(always)]
    fn bind_clock(self, _get_wall_clock: impl FnOnce() -> WallClock) -> Self {
        self
    }

    /// The algorithm, if its whole state is one word.
    #[inline(always)]
    fn as_inline(&self) -> Option<InlineAlgorithm<'_>> {
        self.as_gcra().map(InlineAlgorithm::Bucket)
    }

    #[inline(always)]
    fn as_gcra(&self) -> Option<&gcra::Gcra> {
        None
    }
}

/// Two timestamps from one call.
#[derive(Clone, Copy)]
pub struct Times {
    pub started_at: u64,
    pub now: u64,
}

impl Times {
    #[inline(always)]
    pub const fn new(now: u64) -> Self {
        Self { started_at: now, now }
    }
}

const OTHER_ALGORITHM: &str = "a saved state is checked against its algorithm";

/// `amount * to / from`, rounded down and saturating.
pub fn rescale_amount(amount: u64, from: u64, to: u64) -> u64 {
    u64::try_from(u128::from(amount) * u128::from(to) / u128::from(from.max(1))).unwrap_or(u64::MAX)
}
