//! One policy with its state, and the compare-and-swap loop that decides a request on it.

use crate::algorithm::{Algorithm, Decision, Request, Reservation, Times};
use crate::outcome::Denied;
use crate::state::{AtomicState, ObservedState, UpdateError, back_off};
use crate::sync::const_fn;

/// The outcome of one compare-and-swap attempt. Only a grant has charged anything.
pub enum Attempt<T = Reservation> {
    Granted(T),
    Refused(Denied),
    /// Another thread changed the word after this one had read the clock.
    Conflict {
        timestamp: u64,
    },
    /// The state has been migrated or evicted.
    Retired,
    NeedsSlowPath,
}

impl<T> Attempt<T> {
    #[inline]
    pub fn into_conflict_timestamp(self) -> Option<u64> {
        if let Self::Conflict { timestamp } = self { Some(timestamp) } else { None }
    }
}

/// A policy that is one algorithm. States hold it whole, since a `const fn` could not unwrap it.
pub trait SinglePolicy: Copy + PartialEq + Send + Sync + 'static {
    type Algorithm: Algorithm;

    fn get_algorithm(&self) -> &Self::Algorithm;
}

pub type StateOf<P> = <<P as SinglePolicy>::Algorithm as Algorithm>::State;

/// One policy and its state. A migration retires it and builds its successor.
#[repr(C)]
pub struct Generation<P: SinglePolicy> {
    pub word: AtomicState,
    pub state: StateOf<P>,
    pub policy: P,
}

impl<P: SinglePolicy> Generation<P> {
    const_fn! {
        pub const fn new(policy: P, word: u64, state: StateOf<P>) -> Self {
            Self { word: AtomicState::new(word), state, policy }
        }
    }

    /// Loads the word, reads the clock and swaps, unless the policy is not the `expected` one.
    #[inline(always)]
    pub fn attempt_request(
        &self,
        permits: u64,
        expected: Option<&P>,
        time: impl Fn() -> u64,
    ) -> Attempt {
        let Ok(mut observed) = self.word.load_state() else { return Attempt::Retired };
        if expected.is_some_and(|expected| *expected != self.policy) {
            return Attempt::NeedsSlowPath;
        }
        let (now, request) = (time(), Request::new(permits, 0));
        match self.policy.get_algorithm().try_reserve(
            &self.state,
            &mut observed,
            Times::new(now),
            request,
            None,
        ) {
            Ok(Ok(reservation)) => Attempt::Granted(reservation),
            Ok(Err(denied)) => Attempt::Refused(denied),
            Err(UpdateError::Conflict) => Attempt::Conflict { timestamp: now },
            Err(_) => Attempt::NeedsSlowPath,
        }
    }

    /// As [`Algorithm::fits_now`]. `None` if the word is retired.
    #[inline(always)]
    pub fn fits_now(&self, permits: u64, now: u64) -> Option<bool> {
        let word = self.word.load_state().ok()?.get_value();
        Some(self.policy.get_algorithm().fits_now(&self.state, word, now, permits))
    }
}

/// Runs `attempt` on `word` with the times to decide `request` at, retrying after conflicts.
///
/// The loser of a race first retries with its `conflict_timestamp`. That leaves a rival almost no
/// time to come between its load and its swap, and is safe for a grant that is due at once, since
/// the timestamp lies within the call. Only a new timestamp can justify a refusal or a wait.
#[inline]
pub fn reserve_with_retries(
    algorithm: &impl Algorithm,
    word: &AtomicState,
    request: Request,
    mut conflict_timestamp: Option<u64>,
    time: &impl Fn() -> u64,
    mut attempt: impl FnMut(&mut ObservedState<'_>, Times, Request) -> Result<Decision, UpdateError>,
) -> Result<Decision, UpdateError> {
    let (mut started_at, mut has_backed_off) = (conflict_timestamp, false);
    loop {
        if conflict_timestamp.is_some() && !core::mem::replace(&mut has_backed_off, true) {
            back_off();
        }
        let mut observed = word.load_state()?;
        let may_reuse = algorithm.reuses_timestamp() && request.as_of.is_none();
        let reused_timestamp = conflict_timestamp.take().filter(|_| may_reuse);
        let now = reused_timestamp.unwrap_or_else(|| request.get_time(time));
        let times = Times { started_at: *started_at.get_or_insert(now), now };
        let max_wait = if reused_timestamp.is_some() { 0 } else { request.max_wait };
        match attempt(&mut observed, times, Request { max_wait, ..request }) {
            Ok(Err(_)) if reused_timestamp.is_some() => {}
            Err(UpdateError::Conflict) => conflict_timestamp = Some(now),
            result => return result,
        }
    }
}
