//! The algorithms whose whole state is one word, which a key table keeps in the key's slot.

use super::fixed_window::WindowCounter;
use super::gcra::Gcra;
use super::retry::DecisionState;
use super::saved::SavedState;
use super::{Algorithm, Debt, Decision, Edit, Origin, QuotaStatus, Request, Times};
use crate::state::{AtomicState, ObservedState, UpdateError};

/// Its methods are those of [`Algorithm`], without a state or a ledger.
#[derive(Clone, Copy, PartialEq)]
pub enum InlineAlgorithm<'a> {
    Bucket(&'a Gcra),
    FixedWindow(&'a WindowCounter),
}

macro_rules! dispatch {
    ($inline:expr, |$algorithm:ident| $body:expr) => {
        match $inline {
            InlineAlgorithm::Bucket($algorithm) => $body,
            InlineAlgorithm::FixedWindow($algorithm) => $body,
        }
    };
}

impl InlineAlgorithm<'_> {
    #[inline(always)]
    pub fn create_word(self, now: u64, origin: Origin) -> u64 {
        dispatch!(self, |algorithm| algorithm.create_state(now, origin).0)
    }

    #[inline(always)]
    pub fn try_reserve(
        self,
        observed: &mut ObservedState<'_>,
        now: u64,
        request: Request,
    ) -> Result<Decision, UpdateError> {
        dispatch!(self, |algorithm| algorithm.try_reserve(
            &(),
            observed,
            Times::new(now),
            request,
            None
        ))
    }

    #[inline]
    pub fn reserve_with_retries(
        self,
        word: &AtomicState,
        request: &Request,
        time: impl Fn() -> u64,
    ) -> Result<Decision, UpdateError> {
        dispatch!(self, |algorithm| DecisionState { algorithm, word, state: &(), block: None }
            .reserve_with_retries(request, None, time))
    }

    #[inline(always)]
    pub fn fits_now(self, word: u64, now: u64, permits: u64) -> bool {
        dispatch!(self, |algorithm| algorithm.fits_now(&(), word, now, permits))
    }

    #[inline(always)]
    pub fn get_status(self, word: u64, now: u64) -> QuotaStatus {
        dispatch!(self, |algorithm| algorithm.get_status(&(), word, now))
    }

    #[inline]
    pub fn get_debt(self, word: u64, now: u64) -> Debt {
        dispatch!(self, |algorithm| algorithm.get_debt(&(), word, now))
    }

    /// The highest word that has recovered by `time`.
    #[inline]
    pub fn get_position(self, time: u64) -> u64 {
        dispatch!(self, |algorithm| algorithm.get_position(time))
    }

    pub fn save_word(self, word: u64, now: u64) -> SavedState {
        dispatch!(self, |algorithm| algorithm.save_word(word, now))
    }

    pub fn add_saved_state(self, word: u64, now: u64, saved: &SavedState) -> u64 {
        self.create_word(
            now,
            Origin::Saved { state: &self.save_word(word, now).merge_with(saved), is_key: true },
        )
    }

    pub fn convert_word(self, word: u64, now: u64, next: Self) -> u64 {
        match (self, next) {
            (Self::Bucket(gcra), Self::Bucket(next)) => gcra.convert_arrival_time(word, now, next),
            (Self::FixedWindow(counter), Self::FixedWindow(next)) => {
                counter.migrate_state(&(), word, now, next, Edit::None).0
            }
            // A key that has recovered is as good as unknown.
            _ if word <= self.get_position(now) => 0,
            _ => {
                let balance = dispatch!(self, |algorithm| algorithm.get_balance(&(), word, now));
                next.create_word(now, Origin::Conversion { balance, is_key: true })
            }
        }
    }

    pub fn keeps_grants(self, next: Self) -> bool {
        match (self, next) {
            (Self::Bucket(gcra), Self::Bucket(next)) => gcra.keeps_grants(next),
            (Self::FixedWindow(counter), Self::FixedWindow(next)) => counter.keeps_grants(next),
            _ => false,
        }
    }
}
