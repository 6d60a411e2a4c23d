//! An algorithm that is chosen at run time, and how one's state becomes another's.

use super::gcra::Gcra;
use super::ledger::BucketLedger;
use super::sliding_log::{Pool, SlidingLog};
use super::warm_up::{WarmUp, WarmUpState};
use super::{
    Algorithm, Balance, Change, Debt, Decision, Edit, Origin, QuotaStatus, ReadyTime, Refund,
    RefundOutcome, Request, Times,
};
use crate::rate::Rate;
use crate::state::{ObservedState, UpdateError};

// A tag of its own is cheaper to test than a niche in a variant.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u8)]
pub enum AnyAlgorithm {
    Gcra(Gcra),
    SlidingLog(SlidingLog),
    WarmUp(WarmUp),
}

/// What lies beside the word. Its variant is always its algorithm's.
enum Variant {
    Gcra,
    SlidingLog(Pool),
    WarmUp(WarmUpState),
}

pub struct AnyState {
    variant: Variant,
    /// A key takes a window's memory as it needs it, whatever algorithm it started with.
    is_key: bool,
}

/// Evaluates `$body` with the algorithm and the state of the variant in force.
macro_rules! dispatch {
    ($any:expr, $any_state:expr, |$algorithm:ident, $state:ident| $body:expr) => {
        dispatch!($any, $any_state, |$algorithm, $state| $body, others: $body)
    };
    ($any:expr, $any_state:expr, |$algorithm:ident, $state:ident| $bucket:expr, others: $body:expr) => {
        match ($any, &$any_state.variant) {
            (AnyAlgorithm::Gcra($algorithm), _) => {
                let $state = &();
                $bucket
            }
            (AnyAlgorithm::SlidingLog($algorithm), Variant::SlidingLog($state)) => $body,
            (AnyAlgorithm::WarmUp($algorithm), Variant::WarmUp($state)) => $body,
            _ => unreachable!("a state has its algorithm's variant"),
        }
    };
}

impl AnyAlgorithm {
    pub const fn get_rate(&self) -> Rate {
        match self {
            Self::Gcra(gcra) => gcra.rate,
            Self::SlidingLog(log) => log.rate,
            Self::WarmUp(warm_up) => warm_up.rate,
        }
    }
}

fn wrap_state<S>((word, state): (u64, S), wrap: fn(S) -> Variant, is_key: bool) -> (u64, AnyState) {
    (word, AnyState { variant: wrap(state), is_key })
}

impl Algorithm for AnyAlgorithm {
    type State = AnyState;
    type Ledger = BucketLedger;

    fn allows_early_timestamp(&self) -> bool {
        !matches!(self, Self::WarmUp(_))
    }

    fn create_state(&self, now: u64, origin: Origin) -> (u64, AnyState) {
        let is_key = origin.is_key();
        match self {
            Self::Gcra(gcra) => {
                wrap_state(gcra.create_state(now, origin), |()| Variant::Gcra, is_key)
            }
            Self::SlidingLog(log) => {
                wrap_state(log.create_state(now, origin), Variant::SlidingLog, is_key)
            }
            Self::WarmUp(warm_up) => {
                wrap_state(warm_up.create_state(now, origin), Variant::WarmUp, is_key)
            }
        }
    }

    #[inline(always)]
    fn try_reserve(
        &self,
        state: &AnyState,
        observed: &mut ObservedState<'_>,
        times: Times,
        request: Request,
        ledger: Option<&mut BucketLedger>,
    ) -> Result<Decision, UpdateError> {
        dispatch!(self, state, |algorithm, state| algorithm.try_reserve(state, observed, times, request, ledger),
            others: algorithm.try_reserve(state, observed, times, request, None))
    }

    fn add_charge(
        &self,
        state: &AnyState,
        observed: &mut ObservedState<'_>,
        times: Times,
        permits: u64,
    ) -> Result<u64, UpdateError> {
        dispatch!(self, state, |algorithm, state| algorithm
            .add_charge(state, observed, times, permits))
    }

    fn refund_charge(
        &self,
        state: &AnyState,
        observed: &mut ObservedState<'_>,
        now: u64,
        refund: Refund,
        ledger: &mut BucketLedger,
        next_sequence: &dyn Fn() -> u64,
    ) -> Result<RefundOutcome, UpdateError> {
        dispatch!(self, state, |algorithm, state| algorithm.refund_charge(state, observed, now, refund, ledger, next_sequence),
            others: algorithm.refund_charge(state, observed, now, refund, &mut (), next_sequence))
    }

    fn get_ready_time(
        &self,
        state: &AnyState,
        word: u64,
        now: u64,
        queued_permits: u64,
        permits: u64,
    ) -> ReadyTime {
        dispatch!(self, state, |algorithm, state| algorithm.get_ready_time(
            state,
            word,
            now,
            queued_permits,
            permits
        ))
    }

    #[inline]
    fn fits_now(&self, state: &AnyState, word: u64, now: u64, permits: u64) -> bool {
        dispatch!(self, state, |algorithm, state| algorithm.fits_now(state, word, now, permits))
    }

    fn get_status(&self, state: &AnyState, word: u64, now: u64) -> QuotaStatus {
        dispatch!(self, state, |algorithm, state| algorithm.get_status(state, word, now))
    }

    fn get_debt(&self, state: &AnyState, word: u64, now: u64, paused_until: u64) -> Debt {
        dispatch!(self, state, |algorithm, state| algorithm.get_debt(
            state,
            word,
            now,
            paused_until
        ))
    }

    fn get_balance(&self, state: &AnyState, word: u64, now: u64) -> Balance {
        dispatch!(self, state, |algorithm, state| algorithm.get_balance(state, word, now))
    }

    fn migrate_state(
        &self,
        state: &AnyState,
        word: u64,
        now: u64,
        next: &Self,
        edit: Edit,
    ) -> (u64, AnyState) {
        let is_key = state.is_key;
        match (self, &state.variant, next) {
            (Self::Gcra(gcra), _, Self::Gcra(next)) => wrap_state(
                gcra.migrate_state(&(), word, now, next, edit),
                |()| Variant::Gcra,
                is_key,
            ),
            (Self::SlidingLog(log), Variant::SlidingLog(pool), Self::SlidingLog(next)) => {
                wrap_state(
                    log.migrate_state(pool, word, now, next, edit),
                    Variant::SlidingLog,
                    is_key,
                )
            }
            (Self::WarmUp(warm_up), Variant::WarmUp(state), Self::WarmUp(next)) => wrap_state(
                warm_up.migrate_state(state, word, now, next, edit),
                Variant::WarmUp,
                is_key,
            ),
            _ => {
                let balance = self.get_balance(state, word, now);
                next.create_state(now, Origin::Conversion { balance, is_key })
            }
        }
    }

    fn keeps_grants(&self, next: &Self) -> bool {
        match (self, next) {
            (Self::Gcra(gcra), Self::Gcra(next)) => gcra.keeps_grants(next),
            _ => core::mem::discriminant(self) == core::mem::discriminant(next),
        }
    }

    fn record_change(&self, ledger: &mut BucketLedger, change: Change) {
        if let Self::Gcra(gcra) = self {
            gcra.record_change(ledger, change);
        }
    }

    fn record_refusal(
        &self,
        state: &AnyState,
        observed: &mut ObservedState<'_>,
        now: u64,
    ) -> Result<(), UpdateError> {
        dispatch!(self, state, |algorithm, state| algorithm.record_refusal(state, observed, now))
    }

    fn get_heap_bytes(state: &AnyState) -> usize {
        if let Variant::SlidingLog(pool) = &state.variant {
            SlidingLog::get_heap_bytes(pool)
        } else {
            0
        }
    }

    #[inline(always)]
    fn as_gcra(&self) -> Option<&Gcra> {
        if let Self::Gcra(gcra) = self { Some(gcra) } else { None }
    }
}

impl From<Gcra> for AnyAlgorithm {
    fn from(gcra: Gcra) -> Self {
        Self::Gcra(gcra)
    }
}

impl From<SlidingLog> for AnyAlgorithm {
    fn from(log: SlidingLog) -> Self {
        Self::SlidingLog(log)
    }
}

impl From<WarmUp> for AnyAlgorithm {
    fn from(warm_up: WarmUp) -> Self {
        Self::WarmUp(warm_up)
    }
}
