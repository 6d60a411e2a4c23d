//! One policy with its state, and the compare-and-swap loop that decides a request on it.

use super::member::{Parameters, StateOf};
use crate::algorithm::{Algorithm, Decision, Request, Times};
use crate::state::{AtomicState, ObservedState, Retired, UpdateError, back_off};
use crate::sync::const_fn;
#[cfg(feature = "std")]
use {super::migration::Migration, crate::sync::OnceBox};

/// One policy and its state. A migration retires it and builds its successor.
#[repr(C)]
pub struct Generation<P: Parameters> {
    pub word: AtomicState,
    pub state: StateOf<P>,
    pub policy: P,
    #[cfg(feature = "std")]
    pub(super) migration: OnceBox<Migration<P>>,
}

impl<P: Parameters> Generation<P> {
    const_fn! {
        pub const fn new(policy: P, word: u64, state: StateOf<P>) -> Self {
            Self {
                word: AtomicState::new(word),
                state,
                policy,
                #[cfg(feature = "std")]
                migration: OnceBox::new(),
            }
        }
    }

    #[inline(always)]
    pub(super) fn try_reserve_once(
        &self,
        permits: u64,
        expected_policy: Option<&P>,
        paused_until: u64,
        time: &impl Fn() -> u64,
    ) -> Result<Decision, AttemptError> {
        let Self { state, policy, .. } = self;
        let mut observed = self.word.load_state().map_err(|Retired| AttemptError::Retired)?;
        let now = time();
        if now < paused_until || expected_policy.is_some_and(|expected| expected != policy) {
            return Err(AttemptError::Undecided(None));
        }
        let request = Request::new(permits, 0);
        let result = policy.get_algorithm().try_reserve(
            state,
            &mut observed,
            Times::new(now),
            request,
            None,
        );
        result.map_err(|error| {
            AttemptError::Undecided((error == UpdateError::Conflict).then_some(now))
        })
    }

    #[inline(always)]
    pub(super) fn fits_now(&self, permits: u64, now: u64) -> Result<bool, Retired> {
        let word = self.word.load_state()?.get_value();
        Ok(self.policy.get_algorithm().fits_now(&self.state, word, now, permits))
    }

    #[inline(always)]
    pub(super) fn update_state<T>(
        &self,
        mut attempt: impl FnMut(
            &P::Algorithm,
            &StateOf<P>,
            &mut ObservedState<'_>,
        ) -> Result<T, UpdateError>,
    ) -> Result<T, UpdateError> {
        self.word.update_state(
            #[inline(always)]
            |observed| attempt(self.policy.get_algorithm(), &self.state, observed),
        )
    }
}

/// Why a single attempt decided nothing.
pub(super) enum AttemptError {
    Retired,
    /// With the reading of the clock, if the attempt lost a race.
    Undecided(Option<u64>),
}

impl AttemptError {
    #[inline(always)]
    pub(super) fn into_reading(self) -> Option<u64> {
        if let Self::Undecided(reading) = self { reading } else { None }
    }
}

/// Decides `request`, retrying after conflicts.
///
/// The loser of a race first retries with the reading that it has. That leaves a rival almost no
/// time to come between its load and its swap, and is safe for a grant that is due at once: the
/// reading lies within the call. Only a fresh reading can justify a refusal or a wait.
#[inline(always)]
pub fn decide_request<A: Algorithm>(
    algorithm: &A,
    word: &AtomicState,
    state: &A::State,
    request: Request,
    mut lost_at: Option<u64>,
    mut ledger: Option<&mut A::Ledger>,
    time: impl Fn() -> u64,
) -> Result<Decision, UpdateError> {
    let (mut started_at, mut has_backed_off) = (lost_at, lost_at.is_some());
    if has_backed_off {
        back_off();
    }
    word.update_state(
        #[inline(always)]
        |observed| {
            let reused_reading =
                lost_at.take().filter(|_| A::REUSES_READING && request.as_of.is_none());
            let now = reused_reading.or(request.as_of).unwrap_or_else(&time);
            let times = Times { started_at: *started_at.get_or_insert(now), now };
            let max_wait = if reused_reading.is_some() { 0 } else { request.max_wait };
            match algorithm.try_reserve(
                state,
                observed,
                times,
                Request { max_wait, ..request },
                ledger.as_deref_mut(),
            ) {
                Ok(Err(_)) if reused_reading.is_some() => Err(UpdateError::Conflict),
                Err(UpdateError::Conflict) => {
                    if !core::mem::replace(&mut has_backed_off, true) {
                        back_off();
                    }
                    lost_at = Some(now);
                    Err(UpdateError::Conflict)
                }
                result => result,
            }
        },
    )
}
