//! An algorithm that is chosen at run time, and how one's state becomes another's.

use super::fixed_window::{WindowCounter, WindowLedger};
use super::gcra::Gcra;
use super::ledger::BucketLedger;
use super::saved::SavedState;
use super::sliding_log::{Pool, SlidingLog};
use super::warm_up::{WarmUp, WarmUpState};
use super::{
    Algorithm, Balance, BurstKind, Change, Charge, Debt, Decision, Edit, InlineAlgorithm, Ledger,
    Origin, QuotaStatus, ReadyTime, Refund, RefundOutcome, Request, Times,
};
use crate::clock::WallClock;
use crate::rate::Rate;
use crate::state::{ObservedState, UpdateError};

// A tag of its own is cheaper to test than a niche in a variant.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u8)]
pub enum AnyAlgorithm {
    Gcra(Gcra),
    SlidingLog(SlidingLog),
    WarmUp(WarmUp),
    FixedWindow(WindowCounter),
}

/// What lies beside the word. Its variant is always its algorithm's.
enum Variant {
    Inline,
    SlidingLog(Pool),
    WarmUp(WarmUpState),
}

pub struct AnyState {
    variant: Variant,
    /// A key takes a window's memory as it needs it, whatever algorithm it started with.
    is_key: bool,
}

/// Each algorithm's ledger, which it finds through `AsMut`.
pub struct AnyLedger(BucketLedger, WindowLedger, ());

impl Ledger for AnyLedger {
    const EMPTY: Self = Self(Ledger::EMPTY, Ledger::EMPTY, ());

    fn get_expiry(&self) -> u64 {
        self.0.get_expiry()
    }

    fn get_heap_bytes(&self) -> usize {
        self.0.get_heap_bytes() + self.1.get_heap_bytes()
    }

    fn as_bucket_ledger(&mut self) -> Option<&mut BucketLedger> {
        Some(&mut self.0)
    }
}

macro_rules! implement_as_mut {
    ($($index:tt: $ledger:ty),+) => {$(
        impl AsMut<$ledger> for AnyLedger {
            #[inline(always)]
            fn as_mut(&mut self) -> &mut $ledger {
                &mut self.$index
            }
        }
    )+};
}
implement_as_mut!(0: BucketLedger, 1: WindowLedger, 2: ());

/// Evaluates `$body` with the algorithm and the state of the variant in force.
macro_rules! dispatch {
    ($any:expr, $any_state:expr, |$algorithm:ident, $state:ident| $body:expr) => {
        match ($any, &$any_state.variant) {
            (AnyAlgorithm::Gcra($algorithm), _) => {
                let $state = &();
                $body
            }
            (AnyAlgorithm::FixedWindow($algorithm), _) => {
                let $state = &();
                $body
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
            Self::FixedWindow(counter) => counter.rate,
        }
    }
}

fn wrap_state<S>((word, state): (u64, S), wrap: fn(S) -> Variant, is_key: bool) -> (u64, AnyState) {
    (word, AnyState { variant: wrap(state), is_key })
}

impl Algorithm for AnyAlgorithm {
    type State = AnyState;
    type Ledger = AnyLedger;

    fn allows_early_timestamp(&self) -> bool {
        !matches!(self, Self::WarmUp(_))
    }

    fn create_state(&self, now: u64, origin: Origin) -> (u64, AnyState) {
        let is_key = origin.is_key();
        match self {
            Self::Gcra(gcra) => {
                wrap_state(gcra.create_state(now, origin), |()| Variant::Inline, is_key)
            }
            Self::FixedWindow(counter) => {
                wrap_state(counter.create_state(now, origin), |()| Variant::Inline, is_key)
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
        ledger: Option<&mut AnyLedger>,
    ) -> Result<Decision, UpdateError> {
        dispatch!(self, state, |algorithm, state| algorithm.try_reserve(
            state,
            observed,
            times,
            request,
            ledger.map(AsMut::as_mut)
        ))
    }

    fn add_charge(
        &self,
        state: &AnyState,
        observed: &mut ObservedState<'_>,
        times: Times,
        charge: Charge,
        ledger: &mut AnyLedger,
    ) -> Result<u64, UpdateError> {
        dispatch!(self, state, |algorithm, state| algorithm.add_charge(
            state,
            observed,
            times,
            charge,
            ledger.as_mut()
        ))
    }

    fn refund_charge(
        &self,
        state: &AnyState,
        observed: &mut ObservedState<'_>,
        now: u64,
        refund: Refund,
        ledger: &mut AnyLedger,
        next_sequence: &dyn Fn() -> u64,
    ) -> Result<RefundOutcome, UpdateError> {
        dispatch!(self, state, |algorithm, state| algorithm.refund_charge(
            state,
            observed,
            now,
            refund,
            ledger.as_mut(),
            next_sequence
        ))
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

    fn describe_burst(&self) -> (BurstKind, Rate) {
        match self {
            Self::Gcra(gcra) => gcra.describe_burst(),
            Self::SlidingLog(log) => log.describe_burst(),
            Self::WarmUp(warm_up) => warm_up.describe_burst(),
            Self::FixedWindow(counter) => counter.describe_burst(),
        }
    }

    fn count_later_permits(
        &self,
        state: &AnyState,
        word: u64,
        grant: Refund,
        ledger: &mut AnyLedger,
    ) -> Option<u64> {
        dispatch!(self, state, |algorithm, state| algorithm.count_later_permits(
            state,
            word,
            grant,
            ledger.as_mut()
        ))
    }

    fn get_debt(&self, state: &AnyState, word: u64, now: u64) -> Debt {
        dispatch!(self, state, |algorithm, state| algorithm.get_debt(state, word, now))
    }

    fn get_balance(&self, state: &AnyState, word: u64, now: u64) -> Balance {
        dispatch!(self, state, |algorithm, state| algorithm.get_balance(state, word, now))
    }

    fn save_state(
        &self,
        state: &AnyState,
        observed: &ObservedState<'_>,
        now: u64,
    ) -> Result<SavedState, UpdateError> {
        dispatch!(self, state, |algorithm, state| algorithm.save_state(state, observed, now))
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
                |()| Variant::Inline,
                is_key,
            ),
            (Self::FixedWindow(counter), _, Self::FixedWindow(next)) => wrap_state(
                counter.migrate_state(&(), word, now, next, edit),
                |()| Variant::Inline,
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
        match self.as_inline().zip(next.as_inline()) {
            Some((inline, next)) => inline.keeps_grants(next),
            None => core::mem::discriminant(self) == core::mem::discriminant(next),
        }
    }

    fn record_change(&self, ledger: &mut AnyLedger, change: Change) {
        match self {
            Self::Gcra(gcra) => gcra.record_change(ledger.as_mut(), change),
            Self::FixedWindow(counter) => counter.record_change(ledger.as_mut(), change),
            Self::SlidingLog(_) | Self::WarmUp(_) => {}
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
    fn bind_clock(self, get_wall_clock: impl FnOnce() -> WallClock) -> Self {
        match self {
            Self::FixedWindow(counter) => Self::FixedWindow(counter.bind_clock(get_wall_clock)),
            _ => self,
        }
    }

    #[inline(always)]
    fn as_inline(&self) -> Option<InlineAlgorithm<'_>> {
        match self {
            Self::Gcra(gcra) => gcra.as_inline(),
            Self::FixedWindow(counter) => counter.as_inline(),
            Self::SlidingLog(_) | Self::WarmUp(_) => None,
        }
    }

    #[inline(always)]
    fn as_gcra(&self) -> Option<&Gcra> {
        if let Self::Gcra(gcra) = self { Some(gcra) } else { None }
    }
}

macro_rules! implement_conversions {
    ($($variant:ident: $algorithm:ty),+) => {$(
        impl From<$algorithm> for AnyAlgorithm {
            fn from(algorithm: $algorithm) -> Self {
                Self::$variant(algorithm)
            }
        }
    )+};
}
implement_conversions!(Gcra: Gcra, SlidingLog: SlidingLog, WarmUp: WarmUp, FixedWindow: WindowCounter);
