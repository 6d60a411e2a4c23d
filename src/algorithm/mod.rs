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
mod request;
pub mod retry;
pub mod saved;
mod scale;
pub mod schedule;
pub mod sliding_log;
mod status;
pub mod warm_up;

pub use inline::InlineAlgorithm;
pub use request::*;
use saved::SavedState;
pub use status::*;

use crate::clock::WallClock;
use crate::outcome::Denied;
use crate::rate::{Rate, YEAR};
use crate::state::{ObservedState, UpdateError};

/// Every timeline reaches at least this far. Past its end, a limiter stays closed.
pub const HORIZON: u64 = 26 * YEAR;

/// The outcome of an attempt that reached a decision.
pub type Decision<T = Reservation> = Result<T, Denied>;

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
