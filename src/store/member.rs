//! One algorithm's state, with the retries, locks and migrations around it.

#[cfg(feature = "keyed")]
mod evictable;

use core::cell::Cell;
use core::sync::atomic::Ordering::{AcqRel, Acquire};

#[cfg(feature = "keyed")]
pub use evictable::EvictableMember;

use super::generation::{AttemptError, Generation, decide_request};
use super::{Members, ReadTime, Stored};
use crate::algorithm::{
    Algorithm, Decision, Edit, Ledger, Origin, QuotaStatus, ReadyTime, Refund, RefundOutcome,
    Request, Times,
};
use crate::state::{Retired, UpdateError};
use crate::sync::{AtomicU64, Mutex, const_fn, lock_mutex, lock_mutex_bounded};
#[cfg(feature = "std")]
use {super::migration::Successors, crate::sync::OnceBox};

/// A policy that is one algorithm.
pub trait Parameters: Copy + PartialEq + Send + Sync + 'static {
    type Algorithm: Algorithm;

    fn get_algorithm(&self) -> &Self::Algorithm;
}

pub type StateOf<P> = <<P as Parameters>::Algorithm as Algorithm>::State;
pub type LedgerOf<P> = <<P as Parameters>::Algorithm as Algorithm>::Ledger;

/// What a settlement or a change of policy needs of its store.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub time: ReadTime<'a>,
    pub sequence: &'a AtomicU64,
}

impl Context<'_> {
    /// Returns the previous number.
    pub fn advance_sequence(&self) -> u64 {
        // Pairs with `Store::get_sequence`.
        self.sequence.fetch_add(1, AcqRel)
    }

    #[inline]
    pub fn get_sequence(&self) -> u64 {
        self.sequence.load(Acquire)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum LockMode {
    Wait,
    /// For a rollback within a decision, which gives up rather than wait for a suspended thread.
    Bounded,
}

/// The operations of a [`MemberStore`], whatever its algorithm.
pub trait Member: Sync {
    /// One attempt at permits that are due at `now`.
    fn try_reserve_at(&self, permits: u64, now: u64, sequence: &AtomicU64) -> Option<Decision>;

    fn reserve_permits(&self, request: Request, time: ReadTime<'_>) -> Stored<Decision>;

    fn get_ready_time(
        &self,
        start: u64,
        queued_permits: u64,
        permits: u64,
        time: ReadTime<'_>,
    ) -> Stored<ReadyTime>;

    fn get_status(&self, time: ReadTime<'_>) -> Stored<QuotaStatus>;

    fn add_charge(&self, permits: &Cell<u64>, time: ReadTime<'_>) -> Stored<()>;

    /// Returns whether anything was restored.
    fn refund_charge(&self, refund: Refund, mode: LockMode, context: Context<'_>) -> Stored<bool>;

    fn record_refusal(&self, time: ReadTime<'_>);

    /// Runs `operation` under the settlement lock, unless the state has been evicted.
    fn run_locked(&self, time: ReadTime<'_>, operation: &dyn Fn()) -> Stored<()>;

    #[cfg(feature = "keyed")]
    fn as_evictable(&self) -> &dyn EvictableMember;
}

#[repr(C)]
pub struct MemberStore<P: Parameters> {
    /// Inline, so that a limiter whose state never migrates pays for no indirection.
    first: Generation<P>,
    #[cfg(feature = "std")]
    successors: OnceBox<Successors<P>>,
    /// Whether threads may cache the current generation. A key's is not worth a cache entry.
    #[cfg(feature = "std")]
    is_cacheable: bool,
    /// Held by settlements and migrations, and by no decision that is due at once.
    ledger: Mutex<LedgerOf<P>>,
}

impl<P: Parameters> MemberStore<P> {
    const_fn! {
        pub const fn new(policy: P, word: u64, state: StateOf<P>, _is_cacheable: bool) -> Self {
            Self {
                first: Generation::new(policy, word, state),
                #[cfg(feature = "std")]
                successors: OnceBox::new(),
                #[cfg(feature = "std")]
                is_cacheable: _is_cacheable,
                ledger: Mutex::new(Ledger::EMPTY),
            }
        }
    }

    /// Runs `operation` on the current generation, following migrations.
    #[inline(always)]
    fn with_generation<T>(
        &self,
        _time: &impl Fn() -> u64,
        mut operation: impl FnMut(&Generation<P>) -> Result<T, UpdateError>,
    ) -> Result<T, UpdateError> {
        match operation(&self.first) {
            #[cfg(feature = "std")]
            Err(UpdateError::Retired) => match self.successors.get() {
                Some(successors) => successors.with_current(&self.first, _time, operation),
                None => Err(UpdateError::Retired),
            },
            result => result,
        }
    }

    /// Runs `read` on a consistent snapshot of the state.
    #[inline(always)]
    fn read_state<T>(
        &self,
        time: ReadTime<'_>,
        read: impl Fn(&P::Algorithm, &StateOf<P>, u64) -> T,
    ) -> Stored<T> {
        let result = self.with_generation(
            &time,
            #[inline(always)]
            |generation| {
                generation.update_state(
                    #[inline(always)]
                    |algorithm, state, observed| {
                        let value = read(algorithm, state, observed.get_value());
                        if algorithm.as_gcra().is_some() {
                            Ok(value)
                        } else {
                            observed.validate_read().map(|()| value)
                        }
                    },
                )
            },
        );
        result.map_err(|_| Retired)
    }

    /// Replaces the current generation. The caller holds the ledger's lock.
    #[cfg(feature = "std")]
    fn migrate_state(&self, policy: Option<&P>, edit: Edit, time: ReadTime<'_>) -> Stored<u64> {
        let successors = self.successors.get_or_init(|| Successors::new(self.is_cacheable).into());
        successors.migrate_current(&self.first, policy, edit, time)
    }

    #[cfg(not(feature = "std"))]
    fn migrate_state(&self, _: Option<&P>, _: Edit, _: ReadTime<'_>) -> Stored<u64> {
        Err(Retired)
    }

    /// One attempt on the newest generation.
    #[cfg(feature = "std")]
    #[cold]
    #[inline(never)]
    fn try_successor_once(
        &self,
        permits: u64,
        expected_policy: Option<&P>,
        paused_until: u64,
        time: impl Fn() -> u64,
    ) -> Result<Decision, Option<u64>> {
        let attempt = self.successors.get().ok_or(None)?.with_last_used(
            #[inline(always)]
            |generation| generation.try_reserve_once(permits, expected_policy, paused_until, &time),
        );
        attempt.ok_or(None)?.map_err(AttemptError::into_reading)
    }

    #[cfg(feature = "std")]
    #[cold]
    #[inline(never)]
    fn fits_successor(&self, permits: u64, now: u64) -> bool {
        let probe = |generation: &Generation<P>| generation.fits_now(permits, now).unwrap_or(false);
        self.successors.get().and_then(|successors| successors.with_last_used(probe)) == Some(true)
    }

    /// Handles what an attempt without the lock could not.
    #[cold]
    fn reserve_locked(&self, request: Request, time: ReadTime<'_>) -> Stored<Decision> {
        let mut ledger = lock_mutex(&self.ledger);
        loop {
            match self.with_generation(&time, |Generation { policy, word, state, .. }| {
                decide_request(
                    policy.get_algorithm(),
                    word,
                    state,
                    request,
                    None,
                    Some(&mut *ledger),
                    time,
                )
            }) {
                Err(UpdateError::NeedsCapacity(permits)) => {
                    self.migrate_state(None, Edit::AddCapacity(permits), time)?
                }
                result => return result.map_err(|_| Retired),
            };
        }
    }

    #[inline(always)]
    fn reserve_with_retries(
        &self,
        request: Request,
        mut lost_at: Option<u64>,
        time: &impl Fn() -> u64,
    ) -> Stored<Decision> {
        match self.with_generation(
            time,
            #[inline(always)]
            |Generation { policy, word, state, .. }| {
                decide_request(
                    policy.get_algorithm(),
                    word,
                    state,
                    request,
                    lost_at.take(),
                    None,
                    time,
                )
            },
        ) {
            Ok(decision) => Ok(decision),
            Err(UpdateError::Retired) => Err(Retired),
            Err(_) => self.reserve_locked(request, time),
        }
    }
}

impl<P: Parameters> Members for MemberStore<P> {
    type Policy = P;

    const COUNT: usize = 1;
    // Only an algorithm that cannot reuse a reading does.
    const RECORDS_REFUSALS: bool = !P::Algorithm::REUSES_READING;

    #[inline]
    fn create_members(policy: &P, now: u64, origin: &dyn Fn(usize) -> Origin) -> Self {
        let origin = origin(0);
        let (word, state) = policy.get_algorithm().create_state(now, origin);
        Self::new(*policy, word, state, matches!(origin, Origin::Limiter))
    }

    #[inline(always)]
    fn get_member(&self, _: usize) -> &dyn Member {
        self
    }

    #[inline]
    fn get_policy(&self, time: ReadTime<'_>) -> Stored<P> {
        let policy = self.with_generation(&time, |generation| {
            generation.update_state(|_, _, _| Ok(generation.policy))
        });
        policy.map_err(|_| Retired)
    }

    #[cfg(feature = "std")]
    fn set_policy(&self, policy: &P, context: Context<'_>) -> Stored<()> {
        let mut ledger = lock_mutex(&self.ledger);
        let previous = self.get_policy(context.time)?;
        if previous != *policy {
            // A grant with a number between these two may belong to either policy.
            let first_sequence = context.advance_sequence() + 1;
            let changed_at = self.migrate_state(Some(policy), Edit::None, context.time)?;
            let sequences = first_sequence..=context.advance_sequence();
            previous.get_algorithm().record_change(&mut ledger, changed_at, sequences);
        }
        Ok(())
    }

    #[inline(always)]
    fn try_reserve_once(
        &self,
        permits: u64,
        expected_policy: Option<&P>,
        paused_until: u64,
        time: impl Fn() -> u64,
        _: &AtomicU64,
    ) -> Result<Decision, Option<u64>> {
        match self.first.try_reserve_once(permits, expected_policy, paused_until, &time) {
            #[cfg(feature = "std")]
            Err(AttemptError::Retired) => {
                self.try_successor_once(permits, expected_policy, paused_until, time)
            }
            result => result.map_err(AttemptError::into_reading),
        }
    }

    #[inline(always)]
    fn fits_now(&self, permits: u64, now: u64) -> bool {
        match self.first.fits_now(permits, now) {
            #[cfg(feature = "std")]
            Err(Retired) => self.fits_successor(permits, now),
            result => result.unwrap_or(false),
        }
    }

    #[inline(always)]
    fn try_reserve(
        &self,
        request: Request,
        lost_at: Option<u64>,
        time: &impl Fn() -> u64,
        _: &AtomicU64,
    ) -> Stored<Decision> {
        self.reserve_with_retries(request, lost_at, time)
    }
}

impl<P: Parameters> Member for MemberStore<P> {
    #[inline(always)]
    fn try_reserve_at(&self, permits: u64, now: u64, sequence: &AtomicU64) -> Option<Decision> {
        self.try_reserve_once(permits, None, 0, move || now, sequence).ok()
    }

    #[inline(never)]
    fn reserve_permits(&self, request: Request, time: ReadTime<'_>) -> Stored<Decision> {
        self.reserve_with_retries(request, None, &time)
    }

    #[inline(always)]
    fn get_ready_time(
        &self,
        start: u64,
        queued_permits: u64,
        permits: u64,
        time: ReadTime<'_>,
    ) -> Stored<ReadyTime> {
        self.read_state(
            time,
            #[inline(always)]
            |algorithm, state, word| {
                algorithm.get_ready_time(state, word, start, queued_permits, permits)
            },
        )
    }

    #[inline]
    fn get_status(&self, time: ReadTime<'_>) -> Stored<QuotaStatus> {
        self.read_state(time, |algorithm, state, word| algorithm.get_status(state, word, time()))
    }

    fn add_charge(&self, permits: &Cell<u64>, time: ReadTime<'_>) -> Stored<()> {
        let started_at = time();
        while permits.get() > 0 {
            match self.with_generation(&time, |generation| {
                generation.update_state(|algorithm, state, observed| {
                    algorithm.add_charge(
                        state,
                        observed,
                        Times { started_at, now: time() },
                        permits.get(),
                    )
                })
            }) {
                Ok(charged_permits) => permits.set(permits.get() - charged_permits),
                Err(UpdateError::NeedsCapacity(permits)) => {
                    let _ledger = lock_mutex(&self.ledger);
                    self.migrate_state(None, Edit::AddCapacity(permits), time)?;
                }
                Err(_) => return Err(Retired),
            }
        }
        Ok(())
    }

    fn refund_charge(&self, refund: Refund, mode: LockMode, context: Context<'_>) -> Stored<bool> {
        let ledger = match mode {
            LockMode::Wait => Some(lock_mutex(&self.ledger)),
            LockMode::Bounded => lock_mutex_bounded(&self.ledger),
        };
        let Some(mut ledger) = ledger else { return Ok(false) };
        match self.with_generation(&context.time, |generation| {
            generation.update_state(|algorithm, state, observed| {
                let now = (context.time)();
                algorithm.refund_charge(state, observed, now, refund, &mut ledger, &|| {
                    context.advance_sequence()
                })
            })
        }) {
            Ok(RefundOutcome::Restored) => Ok(true),
            Ok(RefundOutcome::NeedsMigration(edit)) => {
                Ok(self.migrate_state(None, edit, context.time).is_ok())
            }
            Ok(RefundOutcome::Unchanged) => Ok(false),
            Err(_) => Err(Retired),
        }
    }

    #[inline]
    fn record_refusal(&self, time: ReadTime<'_>) {
        if Self::RECORDS_REFUSALS {
            let _evicted = self.with_generation(&time, |generation| {
                generation.update_state(|algorithm, _, observed| algorithm.record_refusal(observed))
            });
        }
    }

    fn run_locked(&self, time: ReadTime<'_>, operation: &dyn Fn()) -> Stored<()> {
        let _ledger = lock_mutex(&self.ledger);
        self.get_policy(time).map(|_| operation())
    }

    #[cfg(feature = "keyed")]
    fn as_evictable(&self) -> &dyn EvictableMember {
        self
    }
}
