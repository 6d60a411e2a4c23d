//! One policy with its state, and the compare-and-swap loop that decides a request on it.

use crate::algorithm::any::AnyAlgorithm;
use crate::algorithm::block::Block;
use crate::algorithm::gcra::Gcra;
use crate::algorithm::{Algorithm, Decision, Request, Reservation, Times};
use crate::outcome::Denied;
use crate::state::{AtomicState, UpdateError, back_off};
use crate::sync::const_fn;

/// The spin hints of a backoff. An untimed grant takes a third of the time of a timed one.
const TIMED_BACKOFF: u32 = 36;
const UNTIMED_BACKOFF: u32 = 12;

/// The outcome of one compare-and-swap attempt. Only a grant has charged anything.
pub enum Attempt<T = Reservation> {
    Granted(T),
    /// A bucket's grant without a clock, whose charge starts at this position.
    Untimed {
        start: u64,
    },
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
    type Algorithm: Algorithm + Into<AnyAlgorithm>;

    fn get_algorithm(&self) -> &Self::Algorithm;
}

pub type StateOf<P> = <<P as SinglePolicy>::Algorithm as Algorithm>::State;

/// What a fast path adds to a plain attempt.
#[derive(Clone, Copy)]
pub enum AttemptMode<'a, P> {
    Timed,
    /// Takes from a bucket's open block, or opens one.
    Blocks,
    /// Leaves any policy but this one to the slow path.
    Expect(&'a P),
}

impl<'a, P> AttemptMode<'a, P> {
    #[inline(always)]
    pub fn map_policy<M>(self, select: impl FnOnce(&P) -> &M) -> AttemptMode<'a, M> {
        match self {
            Self::Timed => AttemptMode::Timed,
            Self::Blocks => AttemptMode::Blocks,
            Self::Expect(policy) => AttemptMode::Expect(select(policy)),
        }
    }
}

/// One policy and its state. A migration retires it and builds its successor.
#[repr(C)]
pub struct Generation<P: SinglePolicy> {
    pub word: AtomicState,
    pub block: Block,
    pub state: StateOf<P>,
    pub policy: P,
}

impl<P: SinglePolicy> Generation<P> {
    const_fn! {
        pub const fn new(policy: P, word: u64, state: StateOf<P>) -> Self {
            Self { word: AtomicState::new(word), block: Block::new(), state, policy }
        }
    }

    #[inline(always)]
    pub fn as_gcra(&self) -> Option<&Gcra> {
        self.policy.get_algorithm().as_gcra()
    }

    /// Loads the word, reads the clock unless a block has room, and swaps.
    #[inline(always)]
    pub fn attempt_request(
        &self,
        permits: u64,
        mode: AttemptMode<'_, P>,
        time: impl Fn() -> u64,
    ) -> Attempt {
        let Ok(mut observed) = self.word.load_state() else { return Attempt::Retired };
        let (word, gcra) =
            (observed.get_value(), self.as_gcra().filter(|_| matches!(mode, AttemptMode::Blocks)));
        if let Some(gcra) = gcra
            && let end = self.block.load_end()
            && word < end
        {
            if let Some(next) = self.block.find_room(gcra, word, end, permits) {
                if observed.swap_state(next).is_ok() {
                    return Attempt::Untimed { start: word };
                }
                return self.retry_untimed(permits).map_or(Attempt::NeedsSlowPath, |start| {
                    Attempt::Granted(Reservation::untimed(start))
                });
            } else if end - word <= gcra.get_block_length() {
                return Attempt::NeedsSlowPath;
            }
        }
        if matches!(mode, AttemptMode::Expect(expected) if *expected != self.policy) {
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
            Ok(Ok(reservation)) => {
                if let Some(gcra) = gcra.filter(|gcra| gcra.opens_block(permits)) {
                    self.block.open_block(gcra, observed.get_value(), now);
                }
                Attempt::Granted(reservation)
            }
            Ok(Err(denied)) => Attempt::Refused(denied),
            Err(UpdateError::Conflict) => Attempt::Conflict { timestamp: now },
            Err(_) => Attempt::NeedsSlowPath,
        }
    }

    /// One attempt on the block alone. Returns where the grant starts.
    #[inline(always)]
    pub fn attempt_untimed(&self, permits: u64) -> Option<u64> {
        let mut observed = self.word.load_state().ok()?;
        let start = observed.get_value();
        let next = self.block.find_room(self.as_gcra()?, start, self.block.load_end(), permits)?;
        observed.swap_state(next).ok().map(|()| start)
    }

    /// After a lost race, tries again until the block runs out.
    #[cold]
    #[inline(never)]
    fn retry_untimed(&self, permits: u64) -> Option<u64> {
        back_off(UNTIMED_BACKOFF);
        loop {
            let start = self.attempt_untimed(permits);
            if start.is_some() || self.fits_now(permits, None) != Some(true) {
                return start;
            }
        }
    }

    /// `word` with a bucket's untimed grants charged as of `now`, which was read after it.
    #[inline]
    pub fn add_untimed_charge(&self, word: u64, now: u64) -> u64 {
        self.as_gcra().map_or(word, |gcra| self.block.add_untimed_charge(gcra, word, now))
    }

    /// As [`Algorithm::fits_now`] or, without a time, whether a block has room. `None` if the word
    /// is retired.
    #[inline(always)]
    pub fn fits_now(&self, permits: u64, now: Option<u64>) -> Option<bool> {
        let word = self.word.load_state().ok()?.get_value();
        Some(match (now, self.as_gcra()) {
            (Some(now), _) => self.policy.get_algorithm().fits_now(&self.state, word, now, permits),
            (None, Some(gcra)) => {
                self.block.find_room(gcra, word, self.block.load_end(), permits).is_some()
            }
            (None, None) => false,
        })
    }
}

/// Decides `request`, retrying after conflicts.
///
/// The loser of a race first retries with its `conflict_timestamp`. That leaves a rival almost no
/// time to come between its load and its swap, and is safe for a grant that is due at once, since
/// the timestamp lies within the call. Only a new timestamp can justify a refusal or a wait.
///
/// Inside a block, the wait may exceed `max_wait` by as long as untimed grants may be overcharged.
/// The caller waits that out, so that they cause no refusal.
#[inline]
pub fn reserve_with_retries<A: Algorithm>(
    (algorithm, word, state): (&A, &AtomicState, &A::State),
    block: Option<&Block>,
    request: Request,
    mut conflict_timestamp: Option<u64>,
    mut ledger: Option<&mut A::Ledger>,
    time: impl Fn() -> u64,
) -> Result<Decision, UpdateError> {
    let (mut started_at, mut has_backed_off) = (conflict_timestamp, false);
    let bucket = block.zip(algorithm.as_gcra());
    loop {
        if conflict_timestamp.is_some() && !core::mem::replace(&mut has_backed_off, true) {
            let is_untimed = bucket
                .is_some_and(|(_, gcra)| request.opens_blocks && gcra.opens_block(request.permits));
            back_off(if is_untimed { UNTIMED_BACKOFF } else { TIMED_BACKOFF });
        }
        let mut observed = word.load_state()?;
        let loaded = observed.get_value();
        let open_bucket =
            bucket.filter(|(block, gcra)| block.get_used_length(gcra, loaded).is_some());
        let may_reuse =
            algorithm.reuses_timestamp() && request.as_of.is_none() && open_bucket.is_none();
        let reused_timestamp = conflict_timestamp.take().filter(|_| may_reuse);
        let now = reused_timestamp.unwrap_or_else(|| request.get_time(&time));
        let mut max_wait = if reused_timestamp.is_some() { 0 } else { request.max_wait };
        if let Some((block, gcra)) = open_bucket {
            let charged_at = if request.as_of.is_some() { time() } else { now };
            observed.assume_value(block.add_untimed_charge(gcra, loaded, charged_at));
            max_wait =
                max_wait.saturating_add(gcra.get_added_time(loaded, observed.get_value(), now));
        }
        let times = Times { started_at: *started_at.get_or_insert(now), now };
        let attempt = Request { max_wait, ..request };
        match algorithm.try_reserve(state, &mut observed, times, attempt, ledger.as_deref_mut()) {
            Ok(Err(_)) if reused_timestamp.is_some() => {}
            Err(UpdateError::Conflict) => conflict_timestamp = Some(now),
            result => {
                if let (Ok(Ok(_)), Some((block, gcra))) = (&result, bucket)
                    && request.opens_blocks
                    && gcra.opens_block(request.permits)
                {
                    block.open_block(gcra, observed.get_value(), now);
                }
                return result;
            }
        }
    }
}
