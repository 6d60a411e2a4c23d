//! What a store needs of each member, whatever its algorithm.

use core::cell::Cell;
use core::sync::atomic::Ordering::AcqRel;

#[cfg(any(feature = "keyed", all(feature = "serde", feature = "std")))]
use crate::algorithm::saved::SavedMember;
use crate::algorithm::{Burst, Decision, QuotaStatus, ReadyTime, Refund, Request};
#[cfg(feature = "keyed")]
use crate::algorithm::{Debt, ledger::BucketLedger};
use crate::state::Retired;
use crate::store::ReadTime;
use crate::sync::{AtomicU64, Mutex, MutexGuard, lock_mutex, lock_mutex_bounded};
#[cfg(doc)]
use {super::MemberStore, crate::algorithm::Algorithm};

/// What a settlement or a change of policy needs of its store.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub time: ReadTime<'a>,
    pub sequence: &'a AtomicU64,
    pub lock_mode: LockMode,
}

impl Context<'_> {
    /// Returns the previous number.
    pub(super) fn advance_sequence(&self) -> u64 {
        // Pairs with `Store::get_sequence`.
        self.sequence.fetch_add(1, AcqRel)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum LockMode {
    Wait,
    /// For a rollback or a sweep within a decision, which gives up rather than wait for a suspended thread.
    Bounded,
}

impl LockMode {
    #[inline]
    pub(crate) fn lock_mutex<T>(self, mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
        match self {
            Self::Wait => Some(lock_mutex(mutex)),
            Self::Bounded => lock_mutex_bounded(mutex),
        }
    }
}

/// The operations of a [`MemberStore`], whatever its algorithm. [`Retired`] means that a key table
/// has evicted it.
pub trait Member: Sync {
    /// The general path.
    fn try_reserve(&self, request: &Request, time: ReadTime) -> Result<Decision, Retired>;

    /// As [`Algorithm::get_ready_time`], from `start` on.
    fn get_ready_time(
        &self,
        start: u64,
        queued_permits: u64,
        permits: u64,
        time: ReadTime,
    ) -> Result<ReadyTime, Retired>;

    fn get_status(&self, time: ReadTime) -> Result<QuotaStatus, Retired>;

    fn get_burst(&self, time: ReadTime) -> Result<Burst, Retired>;

    /// Counts `permits` down as it charges them. They are an overrun of `grant`, if there is one.
    fn add_charge(
        &self,
        permits: &Cell<u64>,
        grant: Option<Refund>,
        time: ReadTime,
    ) -> Result<(), Retired>;

    /// Returns whether anything was restored.
    fn refund_charge(&self, refund: Refund, context: Context) -> Result<bool, Retired>;

    /// As [`Algorithm::count_later_permits`].
    fn count_later_permits(&self, grant: Refund, time: ReadTime) -> Result<Option<u64>, Retired>;

    fn record_refusal(&self, now: u64, time: ReadTime);

    fn reset_state(&self, context: Context) -> Result<(), Retired>;

    /// Charges a bucket's untimed grants now, and returns the time by which no overcharge is left.
    fn close_block(&self, time: ReadTime) -> Result<u64, Retired>;

    /// Runs `operation` under the settlement lock.
    fn run_locked(&self, time: ReadTime, operation: &dyn Fn()) -> Result<(), Retired>;

    /// The state, with times that count from `now`.
    #[cfg(any(feature = "keyed", all(feature = "serde", feature = "std")))]
    fn save_member(&self, now: u64, time: ReadTime) -> Result<SavedMember, Retired>;

    #[cfg(all(feature = "serde", feature = "std"))]
    fn restore_member(
        &self,
        restoration: super::snapshot::Restoration,
        context: Context,
    ) -> Result<(), Retired>;

    /// The member's heap memory, and until when it needs more than its word.
    #[cfg(feature = "keyed")]
    fn get_usage(&self) -> (usize, u64);

    /// Cheap, and changes whenever a decision changes the heap memory.
    #[cfg(feature = "keyed")]
    fn count_migrations(&self) -> u64;

    #[cfg(feature = "keyed")]
    fn get_debt(&self, now: u64) -> Debt;

    /// Retires the state with no successor, and returns its last debt. `None` if it gave up on the lock.
    #[cfg(feature = "keyed")]
    fn evict_state(&self, now: u64, lock_mode: LockMode) -> Option<Debt>;

    /// If the word alone describes the state, retires it after `write_successor` has got its value and
    /// the lowest sequence number to refund. It never waits.
    #[cfg(feature = "keyed")]
    fn export_word(
        &self,
        now: u64,
        is_paused: &dyn Fn() -> bool,
        write_successor: &dyn Fn(u64, u64),
    ) -> bool;

    /// Sets the word of an unpublished bucket or, given none, undoes `evict_state`.
    #[cfg(feature = "keyed")]
    fn restore_word(&self, word: Option<u64>);

    /// Sets the lowest sequence number that an unpublished member refunds, and a bucket's ledger.
    #[cfg(feature = "keyed")]
    fn import_ledger(&self, min_sequence: u64, ledger: Option<&BucketLedger>);

    /// Removes an unpublished bucket's ledger, if that has not expired and is cheap to copy.
    #[cfg(feature = "keyed")]
    fn export_ledger(&self, now: u64) -> Option<BucketLedger>;
}
