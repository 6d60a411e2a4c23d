//! The state word, and the crate's one compare-and-swap loop.

use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use crate::sync::{AtomicU64, const_fn};

/// Set by a migration or an eviction. It freezes the word and keeps its value in the other 63
/// bits, which belong to the algorithm.
const RETIRED: u64 = 1 << 63;

/// The state has been migrated or evicted. Its store knows where to look instead.
#[derive(Debug)]
pub struct Retired;

/// Why an attempt ended without a result. It has charged nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UpdateError {
    /// Another thread changed the word first.
    Conflict,
    /// The word is retired.
    Retired,
    /// The charge must be recorded in the settlement ledger, which the caller has not locked.
    NeedsLedger,
    /// The state has no room for the charge, and its successor will.
    NeedsMigration,
}

impl From<Retired> for UpdateError {
    #[inline]
    fn from(_: Retired) -> Self {
        Self::Retired
    }
}

/// The atomic that orders every decision on one limit.
#[derive(Debug)]
pub struct AtomicState(AtomicU64);

impl AtomicState {
    const_fn! {
        pub const fn new(value: u64) -> Self {
            debug_assert!(value < RETIRED);
            Self(AtomicU64::new(value))
        }
    }

    /// Callers read the clock after this, never before: a thread that read the clock first could
    /// load a word from its own future, and refuse wrongly.
    #[inline(always)]
    pub fn load_state(&self) -> Result<ObservedState<'_>, Retired> {
        // Pairs with `swap_state` and `retire_state`: what was written beside the word before it
        // took this value is visible.
        let value = self.0.load(Acquire);
        if value & RETIRED == 0 {
            Ok(ObservedState { state: self, loaded: value, value })
        } else {
            Err(Retired)
        }
    }

    /// Runs `attempt` until it ends in anything but a conflict.
    #[inline(always)]
    pub fn update_state<T>(
        &self,
        mut attempt: impl FnMut(&mut ObservedState<'_>) -> Result<T, UpdateError>,
    ) -> Result<T, UpdateError> {
        loop {
            match attempt(&mut self.load_state()?) {
                Err(UpdateError::Conflict) => {}
                result => return result,
            }
        }
    }

    /// Freezes the word, unless it is frozen already, and returns its last value.
    #[cfg(feature = "std")]
    #[inline]
    pub fn retire_state(&self) -> u64 {
        // Acquires the last `swap_state`, and releases the migration plan to `load_state`.
        self.0.fetch_or(RETIRED, AcqRel) & !RETIRED
    }

    /// Sets a word that no other thread can change: one that is unpublished, or that the caller
    /// has retired for an eviction that it now cancels.
    #[cfg(feature = "keyed")]
    #[inline]
    pub fn restore_state(&self, value: u64) {
        debug_assert!(value < RETIRED);
        // Pairs with `load_state`, as `swap_state` does.
        self.0.store(value, core::sync::atomic::Ordering::Release);
    }
}

/// The value of the word that one attempt is based on.
pub struct ObservedState<'a> {
    state: &'a AtomicState,
    loaded: u64,
    /// What `loaded` stands for, which is more after untimed grants.
    value: u64,
}

impl ObservedState<'_> {
    #[inline(always)]
    pub fn get_value(&self) -> u64 {
        self.value
    }

    /// Bases the attempt on `value`. The word keeps its own until the swap.
    #[inline]
    pub fn assume_value(&mut self, value: u64) {
        self.value = value;
    }

    /// Replaces the value, if the word still has it.
    #[inline(always)]
    pub fn swap_state(&mut self, next: u64) -> Result<(), UpdateError> {
        debug_assert!(next < RETIRED);
        self.compare_and_swap(next)
    }

    /// Freezes the word, if it still has this value.
    #[cfg(feature = "keyed")]
    #[inline]
    pub fn retire_if_unchanged(&mut self) -> Result<(), UpdateError> {
        self.compare_and_swap(self.value | RETIRED)
    }

    #[inline(always)]
    fn compare_and_swap(&mut self, next: u64) -> Result<(), UpdateError> {
        // Success pairs with `load_state`. Failure is relaxed, since its value is not used.
        let swapped = self.state.0.compare_exchange(self.loaded, next, AcqRel, Relaxed);
        swapped.map(|_| (self.loaded, self.value) = (next, next)).map_err(|_| UpdateError::Conflict)
    }

    /// Checks that what was loaded beside the word, with `Acquire`, belongs to this value.
    #[inline]
    pub fn validate_read(&self) -> Result<(), UpdateError> {
        // Relaxed is enough: a thread that wrote newer data beside the word had loaded a newer
        // word and wrote with `Release`, so this load cannot return the old value.
        if self.state.0.load(Relaxed) == self.loaded { Ok(()) } else { Err(UpdateError::Conflict) }
    }
}

/// Leaves the cache line with the winner of a race, who decides far faster alone than two threads
/// do by turns. A call backs off once at most, which bounds its latency.
#[cold]
#[inline(never)]
pub fn back_off(hint_count: u32) {
    for _ in 0..hint_count {
        core::hint::spin_loop();
    }
}
