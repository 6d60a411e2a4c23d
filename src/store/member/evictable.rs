//! Measuring, evicting and importing a member's state, for the key table.

use super::{MemberStore, Parameters};
use crate::algorithm::ledger::BucketLedger;
use crate::algorithm::{Algorithm, Debt, Ledger};
use crate::state::UpdateError;
use crate::store::ReadTime;
use crate::store::generation::Generation;
use crate::store::migration::Successors;
use crate::sync::{lock_mutex, try_lock_mutex};

/// What a key table needs of a member, besides its decisions.
pub trait EvictableMember {
    /// The member's heap memory, and until when open grants depend on its ledger.
    fn get_usage(&self, time: ReadTime<'_>) -> (usize, u64);

    /// Cheap, and changes whenever a decision changes the heap memory.
    fn count_migrations(&self) -> u64;

    fn get_debt(&self, now: u64, paused_until: u64) -> Debt;

    /// Retires the state with no successor, and returns its last debt.
    fn evict_state(&self, now: u64, pause_end: &dyn Fn() -> u64) -> Debt;

    /// Undoes `evict_state`.
    fn cancel_eviction(&self);

    /// Sets the word of an unpublished bucket.
    fn import_word(&self, word: u64);

    /// Sets the ledger of an unpublished bucket.
    fn import_ledger(&self, ledger: &BucketLedger);
}

impl<P: Parameters> EvictableMember for MemberStore<P> {
    fn get_usage(&self, time: ReadTime<'_>) -> (usize, u64) {
        let mut bytes = P::Algorithm::get_heap_bytes(&self.first.state);
        if self.successors.get().is_some() {
            let current = self.read_state(time, |_, state, _| P::Algorithm::get_heap_bytes(state));
            bytes += current.unwrap_or(0) + Successors::<P>::HEAP_BYTES;
        }
        // A settlement that holds the lock is using the ledger, and reports its growth itself.
        match try_lock_mutex(&self.ledger) {
            Some(ledger) => (bytes + ledger.get_heap_bytes(), ledger.get_expiry()),
            None => (bytes, time() + 1),
        }
    }

    #[inline]
    fn count_migrations(&self) -> u64 {
        self.successors.get().map_or(0, Successors::get_version)
    }

    fn get_debt(&self, now: u64, paused_until: u64) -> Debt {
        let debt = self.read_state(&|| now, |algorithm, state, word| {
            algorithm.get_debt(state, word, now, paused_until)
        });
        debt.unwrap_or_default()
    }

    fn evict_state(&self, now: u64, pause_end: &dyn Fn() -> u64) -> Debt {
        let _ledger = lock_mutex(&self.ledger);
        let debt = self.with_generation(&|| now, |Generation { policy, word, state, .. }| {
            // No migration is in progress, since the lock is held.
            word.load_state()?;
            Ok(policy.get_algorithm().get_debt(state, word.retire_state(), now, pause_end()))
        });
        debt.unwrap_or_default()
    }

    fn cancel_eviction(&self) {
        let _ledger = lock_mutex(&self.ledger);
        // An evicted generation is the one that is retired without a migration.
        let _always_found = self.with_generation(&|| 0, |generation| {
            let word = &generation.word;
            generation
                .migration
                .get()
                .is_none()
                .then(|| word.restore_state(word.retire_state()))
                .ok_or(UpdateError::Retired)
        });
    }

    fn import_word(&self, word: u64) {
        self.first.word.restore_state(word);
    }

    fn import_ledger(&self, ledger: &BucketLedger) {
        if let Some(own) =
            (&mut *lock_mutex(&self.ledger) as &mut dyn core::any::Any).downcast_mut()
        {
            ledger.clone_into(own);
        }
    }
}
