//! One policy with its state, and the single attempt that a fast path makes on it.

#[cfg(feature = "std")]
use super::ThreadCache;
use crate::algorithm::block::{Block, BlockOutcome, BlockState};
use crate::algorithm::{Algorithm, Request, Reservation, Times, any::AnyAlgorithm};
use crate::clock::WallClock;
use crate::outcome::Denied;
use crate::state::{AtomicState, ObservedState, UpdateError};
use crate::sync::const_fn;

/// Reads the time on the store's timeline.
pub type ReadTime<'a> = &'a dyn Fn() -> u64;

/// The outcome of one compare-and-swap attempt. Only a grant has charged anything.
///
/// An `Untimed` grant has the position that its charge starts at. A `Retired` state has been
/// migrated or evicted.
pub enum Attempt<T = Reservation> {
    Granted(T),
    Untimed { start: u64 },
    Refused(Denied),
    Conflict,
    Retired,
    NeedsSlowPath,
}

impl Attempt {
    /// Converts either kind of grant to a `Granted`.
    #[inline(always)]
    pub fn map_grant<T>(self, convert: impl FnOnce(Reservation) -> T) -> Attempt<T> {
        match self {
            Self::Granted(reservation) => Attempt::Granted(convert(reservation)),
            Self::Untimed { start } => Attempt::Granted(convert(Reservation::untimed(start))),
            Self::Refused(denied) => Attempt::Refused(denied),
            Self::Conflict => Attempt::Conflict,
            Self::Retired | Self::NeedsSlowPath => Attempt::NeedsSlowPath,
        }
    }
}

/// A policy that is one algorithm. States hold it whole, since a `const fn` could not unwrap it.
pub trait SinglePolicy: Copy + PartialEq + Send + Sync + 'static {
    type Algorithm: Algorithm + Into<AnyAlgorithm>;

    fn get_algorithm(&self) -> &Self::Algorithm;

    /// `None` if `algorithm` is that of another type of policy.
    fn from_algorithm(algorithm: AnyAlgorithm) -> Option<Self>;

    /// As [`Algorithm::bind_clock`].
    fn bind_member(self, get_wall_clock: impl FnOnce() -> WallClock) -> Self;

    /// `None` while the thread exits.
    #[cfg(feature = "std")]
    fn with_cache<T>(operation: impl FnOnce(&ThreadCache<Generation<Self>>) -> T) -> Option<T>;
}

pub type StateOf<P> = <<P as SinglePolicy>::Algorithm as Algorithm>::State;

/// One policy and its state. A migration retires it and builds its successor.
#[repr(C)]
pub struct Generation<P: SinglePolicy> {
    pub word: AtomicState,
    block: BlockState,
    pub state: StateOf<P>,
    pub policy: P,
}

impl<P: SinglePolicy> Generation<P> {
    const_fn! {
        pub const fn new(policy: P, word: u64, state: StateOf<P>) -> Self {
            Self { word: AtomicState::new(word), block: BlockState::new(), state, policy }
        }
    }

    #[inline(always)]
    pub fn get_block(&self) -> Option<Block<'_>> {
        self.policy.get_algorithm().as_gcra().map(|gcra| Block { state: &self.block, gcra })
    }

    /// The timestamp for a write, as of which `observed` then includes the untimed grants.
    pub fn read_time(&self, observed: &mut ObservedState, time: impl Fn() -> u64) -> u64 {
        let (word, now) = (observed.get_value(), time());
        observed.assume_value(
            self.get_block().map_or(word, |block| block.add_untimed_charge(word, now)),
        );
        now
    }

    /// Loads the word, reads the clock unless a block has room, and swaps.
    #[inline(always)]
    pub fn attempt_request(
        &self,
        permits: u64,
        has_blocks: bool,
        time: impl Fn() -> u64,
    ) -> Attempt {
        let Self { word, state, policy, .. } = self;
        let Ok(mut observed) = word.load_state() else { return Attempt::Retired };
        let block = self.get_block().filter(|_| has_blocks);
        if let Some(block) = block {
            match block.attempt_grant(&mut observed, permits) {
                BlockOutcome::Granted { start } => return Attempt::Untimed { start },
                BlockOutcome::Conflict => {
                    let reservation = block.retry_grant(word, permits).map(Reservation::untimed);
                    return reservation.map_or(Attempt::NeedsSlowPath, Attempt::Granted);
                }
                BlockOutcome::Exhausted => return Attempt::NeedsSlowPath,
                BlockOutcome::Outside => {}
            }
        }
        let (times, request) = (Times::new(time()), Request::new(permits, 0));
        match policy.get_algorithm().try_reserve(state, &mut observed, times, request, None) {
            Ok(Ok(reservation)) => {
                if let Some(block) = block {
                    block.open_next(observed.get_value(), permits, times.now);
                }
                Attempt::Granted(reservation)
            }
            Ok(Err(denied)) => Attempt::Refused(denied),
            Err(UpdateError::Conflict) => Attempt::Conflict,
            Err(_) => Attempt::NeedsSlowPath,
        }
    }

    /// As [`Algorithm::fits_now`] or, without a time, whether a block has room. `None` if the word
    /// is retired.
    #[inline(always)]
    pub fn fits_now(&self, permits: u64, now: Option<u64>) -> Option<bool> {
        let word = self.word.load_state().ok()?.get_value();
        Some(match now {
            Some(now) => self.policy.get_algorithm().fits_now(&self.state, word, now, permits),
            None => self.get_block().is_some_and(|block| block.has_room(word, permits)),
        })
    }
}
