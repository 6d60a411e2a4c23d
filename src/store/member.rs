//! One algorithm's state, with the retries, locks and migrations around it.

#[cfg(any(feature = "keyed", all(feature = "serde", feature = "std")))]
pub mod snapshot;

mod interface;

use core::cell::Cell;

pub use interface::{Context, LockMode, Member};

use super::generation::StateOf;
use super::{Attempt, Generation, Generations, ReadTime, SinglePolicy};
use crate::algorithm::block::BlockOutcome;
#[cfg(any(feature = "keyed", all(feature = "serde", feature = "std")))]
use crate::algorithm::saved::SavedMember;
use crate::algorithm::{
    Algorithm, Burst, Change, Charge, Decision, Edit, Ledger, Origin, QuotaStatus, ReadyTime,
};
use crate::algorithm::{Refund, RefundOutcome, Request, Reservation, Times, retry::DecisionState};
use crate::outcome::UNKNOWN_RECEIPT;
use crate::state::{ObservedState, Retired, UpdateError};
use crate::sync::{Mutex, MutexGuard, const_fn, lock_mutex, run_cold};
#[cfg(feature = "keyed")]
use crate::{algorithm::Debt, algorithm::ledger::BucketLedger};

/// Each settlement of an inline key copies its ledger.
#[cfg(feature = "keyed")]
const MAX_EXPORTED_BYTES: usize = 1_024;

/// What the settlement lock guards.
struct Settlements<L> {
    ledger: L,
    /// Grants with a lower sequence number were charged to a state that has gone.
    min_sequence: u64,
    /// The same, for the last change of policy. Grants from before it matter until `needed_until`.
    changed_sequence: u64,
    /// Until then the word alone does not describe the state, whatever the ledger's expiry.
    needed_until: u64,
}

impl<L: Ledger> Settlements<L> {
    const EMPTY: Self =
        Self { ledger: L::EMPTY, min_sequence: 0, changed_sequence: 0, needed_until: 0 };

    #[cfg(feature = "keyed")]
    fn get_expiry(&self) -> u64 {
        self.ledger.get_expiry().max(self.needed_until)
    }
}

#[repr(C)]
pub struct MemberStore<P: SinglePolicy> {
    generations: Generations<P>,
    /// Held by settlements and migrations, and by no decision that is due at once.
    settlements: Mutex<Settlements<<P::Algorithm as Algorithm>::Ledger>>,
    /// The word that a limiter started with, or 0 for a key.
    #[cfg(all(feature = "serde", feature = "std"))]
    initial_word: u64,
}

impl<P: SinglePolicy> MemberStore<P> {
    const_fn! {
        pub const fn from_state(policy: P, word: u64, state: StateOf<P>, is_direct: bool) -> Self {
            Self {
                generations: Generations::new(Generation::new(policy, word, state), is_direct),
                settlements: Mutex::new(Settlements::EMPTY),
                #[cfg(all(feature = "serde", feature = "std"))]
                initial_word: if is_direct { word } else { 0 },
            }
        }
    }

    #[inline]
    pub fn new(policy: &P, now: u64, origin: Origin) -> Self {
        let (word, state) = policy.get_algorithm().create_state(now, origin);
        Self::from_state(*policy, word, state, matches!(origin, Origin::Limiter))
    }

    /// Evicts a key's member whose window has grown, and returns one that has the larger pool inline.
    #[cfg(feature = "keyed")]
    pub fn take_grown_member(&self, now: u64) -> Option<Self> {
        // After any other migration, a decision must not wait for the lock.
        self.generations.load_grown()?;
        let settlements = &mut *lock_mutex(&self.settlements);
        Some(Self {
            generations: Generations::new(self.generations.take_grown_generation(now)?, false),
            settlements: Mutex::new(core::mem::replace(settlements, Settlements::EMPTY)),
            #[cfg(feature = "serde")]
            initial_word: 0,
        })
    }

    /// As [`Generation::attempt_request`], on the generation that this thread used last.
    #[inline(always)]
    pub fn attempt_request(
        &self,
        permits: u64,
        has_blocks: bool,
        time: impl Fn() -> u64 + Copy,
    ) -> Attempt {
        let attempt = self.generations.first.attempt_request(permits, has_blocks, time);
        let Attempt::Retired = attempt else { return attempt };
        // Beside an untimed grant, even one more call counts.
        let untimed = move |current: &Generation<P>| {
            Some(current.get_block()?.attempt_grant(&mut current.word.load_state().ok()?, permits))
        };
        // As a plain grant, an untimed one is checked against the sequence, which tells its policy.
        if has_blocks
            && let Some(BlockOutcome::Granted { start }) =
                self.generations.with_cached(untimed).flatten()
        {
            return Attempt::Granted(Reservation::untimed(start));
        }
        self.attempt_on_successor(permits, has_blocks, time).map_grant(|reservation| reservation)
    }

    #[cold]
    #[inline(never)]
    fn attempt_on_successor(&self, n: u64, has_blocks: bool, time: impl Fn() -> u64) -> Attempt {
        let attempt = self.generations.with_last_used(
            #[inline(always)]
            move |current| current.attempt_request(n, has_blocks, time),
        );
        attempt.unwrap_or(Attempt::Retired)
    }

    /// A cheap probe, after which a commit as of `now` will usually succeed. False proves nothing.
    /// Without a time, only a block can have room.
    #[inline(always)]
    pub fn fits_now(&self, permits: u64, now: Option<u64>) -> bool {
        let probe = move |generation: &Generation<P>| generation.fits_now(permits, now);
        self.generations.first.fits_now(permits, now).unwrap_or_else(|| {
            run_cold(move || self.generations.with_last_used(probe) == Some(Some(true)))
        })
    }

    /// Runs `attempt` on the current generation's word until it ends in anything but a conflict.
    #[inline]
    fn update_state<T>(
        &self,
        time: ReadTime,
        mut attempt: impl FnMut(&Generation<P>, &mut ObservedState) -> Result<T, UpdateError>,
    ) -> Result<T, UpdateError> {
        self.generations.with_current(time, |generation| {
            generation.word.update_state(|observed| attempt(generation, observed))
        })
    }

    /// Runs `read` on a consistent snapshot of the state.
    #[inline]
    fn read_state<T>(
        &self,
        time: ReadTime,
        read: impl Fn(&P, &StateOf<P>, u64) -> T,
    ) -> Result<T, Retired> {
        let result = self.update_state(time, |Generation { policy, state, .. }, observed| {
            let value = read(policy, state, observed.get_value());
            if policy.get_algorithm().as_inline().is_none() {
                observed.validate_read()?;
            }
            Ok(value)
        });
        result.map_err(|_| Retired)
    }

    /// A successor's policy is copied, so that no call needs what `read` borrows in memory.
    #[inline(always)]
    pub fn read_policy<T>(&self, time: ReadTime, read: impl Fn(&P) -> T) -> Result<T, Retired> {
        let copy =
            move || self.update_state(time, |current, _| Ok(current.policy)).map_err(|_| Retired);
        match self.generations.first.word.load_state() {
            Ok(_) => Ok(read(&self.generations.first.policy)),
            Err(Retired) => Ok(read(&run_cold(copy)?)),
        }
    }

    pub fn set_policy(&self, policy: &P, context: Context) -> Result<(), Retired> {
        let Settlements { ledger, min_sequence, changed_sequence, needed_until } =
            &mut *lock_mutex(&self.settlements);
        let previous = self.read_policy(context.time, P::clone)?;
        if previous != *policy {
            // A grant with a number between these two may belong to either policy.
            let first_sequence = context.advance_sequence() + 1;
            let (word, changed_at) =
                self.generations.migrate_state(Some(policy), Edit::None, context.time)?;
            let sequences = first_sequence..=context.advance_sequence();
            let keeps_grants = previous.get_algorithm().keeps_grants(policy.get_algorithm());
            if !keeps_grants {
                *min_sequence = sequences.end() + 1;
            }
            previous
                .get_algorithm()
                .record_change(ledger, Change { word, changed_at, sequences, keeps_grants });
        }
        // Also for an equal policy, which a key may now have from another source.
        (*changed_sequence, *needed_until) =
            (context.advance_sequence() + 1, self.get_status(context.time)?.reset_at);
        Ok(())
    }
}

impl<P: SinglePolicy> Member for MemberStore<P> {
    fn try_reserve(&self, request: &Request, time: ReadTime) -> Result<Decision, Retired> {
        let mut settlements = None::<MutexGuard<Settlements<_>>>;
        loop {
            let result = self.generations.with_current(
                time,
                #[inline(always)]
                |generation| {
                    let Generation { word, state, policy, .. } = generation;
                    let (algorithm, block) = (policy.get_algorithm(), generation.get_block());
                    let ledger = settlements.as_mut().map(|locked| &mut locked.ledger);
                    let current = DecisionState { algorithm, word, state, block };
                    current.reserve_with_retries(request, ledger, time)
                },
            );
            match result {
                Ok(decision) => {
                    if let Some((locked, reservation)) = settlements.as_mut().zip(decision.ok()) {
                        locked.needed_until = locked.needed_until.max(reservation.due);
                    }
                    return Ok(decision);
                }
                Err(UpdateError::Retired) => return Err(Retired),
                Err(UpdateError::NeedsMigration) if settlements.is_some() => {
                    self.generations.migrate_state(None, Edit::None, time)?;
                }
                Err(_) => _ = settlements.get_or_insert_with(|| lock_mutex(&self.settlements)),
            }
        }
    }

    fn get_ready_time(
        &self,
        start: u64,
        queued_permits: u64,
        permits: u64,
        time: ReadTime,
    ) -> Result<ReadyTime, Retired> {
        self.read_state(time, |policy, state, word| {
            policy.get_algorithm().get_ready_time(state, word, start, queued_permits, permits)
        })
    }

    #[inline]
    fn get_status(&self, time: ReadTime) -> Result<QuotaStatus, Retired> {
        self.read_state(time, |policy, state, word| {
            policy.get_algorithm().get_status(state, word, time())
        })
    }

    fn get_burst(&self, time: ReadTime) -> Result<Burst, Retired> {
        self.read_state(time, |policy, state, word| {
            let algorithm = policy.get_algorithm();
            let (kind, rate) = algorithm.describe_burst();
            Burst { kind, rate, status: algorithm.get_status(state, word, time()) }
        })
    }

    fn add_charge(
        &self,
        permits: &Cell<u64>,
        grant: Option<Refund>,
        time: ReadTime,
    ) -> Result<(), Retired> {
        let (started_at, Settlements { ledger, min_sequence, .. }) =
            (time(), &mut *lock_mutex(&self.settlements));
        let reservation =
            grant.map(|Refund { reservation, sequence, .. }| match sequence < *min_sequence {
                // It is another algorithm's receipt.
                true => Reservation { receipt: UNKNOWN_RECEIPT, ..reservation },
                false => reservation,
            });
        while permits.get() > 0 {
            match self.update_state(time, |current @ Generation { policy, state, .. }, observed| {
                let times = Times { started_at, now: current.read_time(observed, time) };
                let charge = Charge { permits: permits.get(), reservation };
                policy.get_algorithm().add_charge(state, observed, times, charge, ledger)
            }) {
                Ok(charged_permits) => permits.set(permits.get() - charged_permits),
                Err(UpdateError::NeedsMigration) => {
                    _ = self.generations.migrate_state(None, Edit::None, time)?
                }
                Err(_) => return Err(Retired),
            }
        }
        Ok(())
    }

    fn refund_charge(&self, refund: Refund, context: Context) -> Result<bool, Retired> {
        let mut settlements = context.lock_mode.lock_mutex(&self.settlements);
        let Some(Settlements { ledger, min_sequence, needed_until, .. }) =
            settlements.as_deref_mut()
        else {
            return Ok(false);
        };
        let (time, advance) = (context.time, || context.advance_sequence());
        match self.update_state(time, |current @ Generation { policy, state, .. }, observed| {
            if refund.sequence < *min_sequence {
                return Ok(RefundOutcome::Unchanged);
            }
            let now = current.read_time(observed, time);
            current.get_block().inspect(|block| block.raise_floor(observed.get_value()));
            policy.get_algorithm().refund_charge(state, observed, now, refund, ledger, &advance)
        }) {
            Ok(RefundOutcome::Restored) => {
                *needed_until = refund.reservation.due.max(*needed_until);
                Ok(true)
            }
            Ok(RefundOutcome::NeedsMigration(edit)) => {
                Ok(self.generations.migrate_state(None, edit, time).is_ok())
            }
            Ok(RefundOutcome::Unchanged) => Ok(false),
            Err(_) => Err(Retired),
        }
    }

    fn count_later_permits(&self, grant: Refund, time: ReadTime) -> Result<Option<u64>, Retired> {
        let Settlements { ledger, min_sequence, .. } = &mut *lock_mutex(&self.settlements);
        let count = self.update_state(time, |Generation { policy, state, .. }, observed| {
            let count = (grant.sequence >= *min_sequence).then(|| {
                policy.get_algorithm().count_later_permits(
                    state,
                    observed.get_value(),
                    grant,
                    ledger,
                )
            });
            observed.validate_read().map(|()| count.flatten())
        });
        count.map_err(|_| Retired)
    }

    fn record_refusal(&self, now: u64, time: ReadTime) {
        let _evicted = self.update_state(time, |Generation { policy, state, .. }, observed| {
            policy.get_algorithm().record_refusal(state, observed, now)
        });
    }

    fn reset_state(&self, context: Context) -> Result<(), Retired> {
        let Settlements { ledger, min_sequence, .. } = &mut *lock_mutex(&self.settlements);
        self.generations.migrate_state(None, Edit::Reset, context.time)?;
        (*ledger, *min_sequence) = (Ledger::EMPTY, context.advance_sequence() + 1);
        Ok(())
    }

    fn close_block(&self, time: ReadTime) -> Result<u64, Retired> {
        let deadline = self.update_state(time, |current, observed| {
            current.get_block().map_or(Ok(0), |block| block.write_untimed_charge(observed, time()))
        });
        deadline.map_err(|_| Retired)
    }

    fn run_locked(&self, time: ReadTime, operation: &dyn Fn()) -> Result<(), Retired> {
        let _settlements = lock_mutex(&self.settlements);
        self.read_policy(time, |_| operation())
    }

    #[cfg(any(feature = "keyed", all(feature = "serde", feature = "std")))]
    fn save_member(&self, now: u64, time: ReadTime) -> Result<SavedMember, Retired> {
        self.save_current(now, time)
    }

    #[cfg(all(feature = "serde", feature = "std"))]
    fn restore_member(
        &self,
        restoration: snapshot::Restoration,
        context: Context,
    ) -> Result<(), Retired> {
        self.add_saved_state(restoration, context)
    }

    #[cfg(feature = "keyed")]
    fn get_usage(&self) -> (usize, u64) {
        let bytes = self.generations.get_heap_bytes();
        // A settlement that holds the lock is using the ledger, and reports its growth itself.
        crate::sync::try_lock_mutex(&self.settlements).map_or((bytes, u64::MAX), |settlements| {
            (bytes + settlements.ledger.get_heap_bytes(), settlements.get_expiry())
        })
    }

    #[cfg(feature = "keyed")]
    #[inline]
    fn count_migrations(&self) -> u64 {
        self.generations.count_migrations()
    }

    #[cfg(feature = "keyed")]
    fn get_debt(&self, now: u64) -> Debt {
        let read = |policy: &P, state: &_, word| policy.get_algorithm().get_debt(state, word, now);
        self.read_state(&|| now, read).unwrap_or_default()
    }

    #[cfg(feature = "keyed")]
    fn evict_state(&self, now: u64, lock_mode: LockMode) -> Option<Debt> {
        let _settlements = lock_mode.lock_mutex(&self.settlements)?;
        self.generations.with_newest(|Generation { word, state, policy, .. }| {
            Some(policy.get_algorithm().get_debt(state, word.retire_state(), now))
        })
    }

    #[cfg(feature = "keyed")]
    fn export_word(
        &self,
        now: u64,
        is_paused: &dyn Fn() -> bool,
        write_successor: &dyn Fn(u64, u64),
    ) -> bool {
        let Some(settlements) = crate::sync::try_lock_mutex(&self.settlements) else {
            return false;
        };
        let min_sequence = settlements.min_sequence.max(settlements.changed_sequence);
        let move_word = |observed: &mut ObservedState| {
            write_successor(observed.get_value(), min_sequence);
            observed.retire_if_unchanged()
        };
        settlements.get_expiry() <= now
            && !is_paused()
            && self.generations.with_newest(|current| current.word.update_state(move_word).is_ok())
    }

    #[cfg(feature = "keyed")]
    fn restore_word(&self, value: Option<u64>) {
        // No migration can start while the word is retired.
        self.generations.with_newest(|Generation { word, .. }| {
            word.restore_state(value.unwrap_or_else(|| word.retire_state()));
        });
    }

    #[cfg(feature = "keyed")]
    fn import_ledger(&self, min_sequence: u64, ledger: Option<&BucketLedger>) {
        let settlements = &mut *lock_mutex(&self.settlements);
        settlements.min_sequence = min_sequence;
        if let Some((ledger, own)) = ledger.zip(settlements.ledger.as_bucket_ledger()) {
            ledger.clone_into(own);
        }
    }

    #[cfg(feature = "keyed")]
    fn export_ledger(&self, now: u64) -> Option<BucketLedger> {
        let settlements = &mut *lock_mutex(&self.settlements);
        let ledger = settlements.ledger.as_bucket_ledger()?;
        (ledger.get_expiry() > now && ledger.get_heap_bytes() <= MAX_EXPORTED_BYTES)
            .then(|| core::mem::replace(ledger, Ledger::EMPTY))
    }
}
