//! Finds a key's state and chooses its policy, for every operation of a handle.
//!
//! A call runs on the state without a lock if that has the policy that the call needs. Otherwise it
//! takes the shard's lock, to create the key, to change its policy, or to promote its word to an entry.
//! A key that has recovered is treated as an unknown one, so it does not matter whether it was swept.

use std::borrow::Borrow;
use std::cell::Cell;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use super::KeyHandle;
use super::entry::KeyEntry;
use super::guard::{NewState, NewWord, ShardGuard};
use super::plans::{DEFAULT_PLAN, PINNED_PLAN, Plan};
use super::shard::ShardTable;
use super::state::{InlineKey, KeyState, LOCKED};
use crate::algorithm::Origin;
use crate::algorithm::saved::RestoreTime;
use crate::clock::Clock;
use crate::policy::Policy;
use crate::state::{AtomicState, UpdateError};
use crate::store::{LockMode, ReadTime};
use crate::sync::AtomicU64;

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    /// Changes nothing, not even the key's policy.
    Read,
    /// A decision, or its probe. Without a supplied policy, it returns the key to the default.
    Request { permits: u64 },
    /// A settlement or a pause. Without a supplied policy, it leaves a key that is in use its own,
    /// and gives any other `plan`. If that is `PINNED_PLAN`, the supplied policy replaces a pinned one too.
    Adjustment { plan: Plan, lock_mode: LockMode },
}

/// What must happen to a key before a call can use it.
#[derive(PartialEq)]
enum PolicyChange {
    None,
    Convert,
    /// It is unused, and starts again as an unknown key. Only its pause stays.
    Restart,
}

/// It gets the key's state, and the time of its creation if it is new. [`UpdateError::NeedsLedger`]
/// asks for an entry. After any error it has changed nothing.
pub trait Operation<P: Policy, T>: Fn(KeyState<P>, Option<u64>) -> Result<T, UpdateError> {}

impl<P: Policy, T, F: Fn(KeyState<P>, Option<u64>) -> Result<T, UpdateError>> Operation<P, T>
    for F
{
}

impl<K, Q, P, C, S> KeyHandle<'_, K, Q, P, C, S>
where
    K: Hash + Eq + Clone + Borrow<Q>,
    Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    P: Policy,
    C: Clock,
    S: BuildHasher,
{
    /// Whether the key's policy is pinned, or is the supplied one, or else is `plan`.
    #[inline(always)]
    pub(super) fn accepts_state(&self, state: &KeyState<P>, plan: Plan, time: ReadTime) -> bool {
        let own_plan = state.get_plan();
        own_plan == PINNED_PLAN && plan != PINNED_PLAN
            || match &self.policy {
                Some(policy) => own_plan != DEFAULT_PLAN && state.has_policy(policy, time),
                None => own_plan == plan,
            }
    }

    #[inline(always)]
    fn choose_change(&self, state: &KeyState<P>, access: Access, time: ReadTime) -> PolicyChange {
        let plan = if let Access::Adjustment { plan, .. } = access { plan } else { DEFAULT_PLAN };
        let has_read_policy = || {
            access == Access::Read
                && self.policy.is_some_and(|policy| state.has_policy(&policy, time))
        };
        if self.accepts_state(state, plan, time) || has_read_policy() {
            return PolicyChange::None;
        }
        let (now, needs_policy) =
            (time(), self.policy.is_some() || matches!(access, Access::Request { .. }));
        if (needs_policy || state.get_pause_end() <= now) && state.is_unused(now, now) {
            PolicyChange::Restart
        } else if needs_policy {
            PolicyChange::Convert
        } else {
            PolicyChange::None
        }
    }

    pub(super) fn lock_shard(&self) -> ShardGuard<'_, K, P, S> {
        self.limiter.table.lock_shard(self.limiter.table.get_shard_index(self.hash))
    }

    /// Runs `operation` under the policy that `access` needs. `None` if a bounded lock was not free.
    /// `has_slot` is false after a failed lookup.
    #[inline]
    pub(super) fn with_key_state<T>(
        &self,
        access: Access,
        has_slot: bool,
        time: ReadTime,
        operation: impl Operation<P, T>,
    ) -> Option<T> {
        let (keys, has_grown) = (&self.limiter.table, Cell::new(false));
        let lock_mode = if let Access::Adjustment { lock_mode, .. } = access {
            lock_mode
        } else {
            LockMode::Wait
        };
        let attempt = |state: KeyState<P>| {
            if self.choose_change(&state, access, time) != PolicyChange::None {
                // An entry that has been moved shows no policy, and its successor may have this one.
                state.read_store(0, |store| store.get_status(time))?;
                return Err(UpdateError::NeedsMigration);
            }
            let entry = if let KeyState::Entry(entry) = state { Some(entry) } else { None };
            let result = operation(state, None)?;
            has_grown.set(entry.is_some_and(|entry| match access {
                Access::Read => false,
                Access::Request { .. } => entry.has_uncounted_migrations(),
                Access::Adjustment { .. } => entry.has_uncounted_bytes(),
            }));
            Ok(result)
        };
        let result = has_slot.then(|| keys.with_state(self.hash, self.key, attempt)).flatten();
        if result.is_some() && !has_grown.get() {
            return result;
        }
        // A request that has been decided leaves the count to the key's next call, rather than wait.
        let is_decided = result.is_some() && matches!(access, Access::Request { .. });
        let lock_mode = if is_decided { LockMode::Bounded } else { lock_mode };
        let Some(mut shard) = keys.try_lock_shard(keys.get_shard_index(self.hash), lock_mode)
        else {
            return result;
        };
        if result.is_none() {
            return Some(self.run_locked(&mut shard, access, time, operation));
        }
        if let Some((table, index)) = shard.find_slot(self.hash, self.key) {
            let now = time();
            if !(is_decided
                && shard.replace_grown_entry(&table, index, (self.hash, self.key.to_owned()), now))
            {
                shard.recount_slot(&table, index, now);
            }
        }
        result
    }

    /// As `with_key_state`, for the holder of the shard's lock.
    #[inline(never)]
    pub(super) fn run_locked<T>(
        &self,
        shard: &mut ShardGuard<'_, K, P, S>,
        access: Access,
        time: ReadTime,
        operation: impl Operation<P, T>,
    ) -> T {
        let mut paused_until = 0;
        while let Some((table, index)) = shard.find_slot(self.hash, self.key) {
            let state = table
                .get_state(&self.limiter.table.plans, index, table.slots.get_word(index))
                .expect(LOCKED);
            let (change, now) = (self.choose_change(&state, access, time), time());
            let result = match (change, access) {
                (PolicyChange::Restart, Access::Read) => {
                    paused_until = state.get_pause_end();
                    break;
                }
                (PolicyChange::Restart, _) => {
                    // If the key is charged meanwhile, it stays, and is converted.
                    if let Some(pause_end) =
                        state.evict_unused([now, now], u64::MAX, LockMode::Wait)
                    {
                        shard.unlink_slots(&table, [index]);
                        paused_until = pause_end;
                    }
                    continue;
                }
                (PolicyChange::Convert, Access::Read) => {
                    operation(KeyState::Entry(&self.convert_copy(&state, now, time)), None)
                }
                (PolicyChange::Convert, _) => {
                    let entry = shard.promote_slot(&table, index, (self.hash, self.key));
                    shard.apply_policy(&entry, self.hash, self.policy.as_ref(), time);
                    operation(KeyState::Entry(&entry), None)
                }
                (PolicyChange::None, _) => operation(state, None)
                    .or_else(|_| self.run_on_word(shard, &table, index, time, &operation)),
            };
            shard.recount_slot(&table, index, now);
            return result.expect(LOCKED);
        }
        let now = time();
        let (result, state) = self.run_on_new_key(shard, access, [now, paused_until], operation);
        if let Some(state) = state {
            shard.insert_key(self.hash, self.key.to_owned(), state, now);
        }
        result
    }

    /// Runs an operation that needs an entry on a copy of a key's word. If a word and a short ledger
    /// cannot hold the result, it promotes the key and runs it there.
    fn run_on_word<T>(
        &self,
        shard: &mut ShardGuard<'_, K, P, S>,
        table: &ShardTable<K, P>,
        index: usize,
        time: ReadTime,
        operation: &impl Operation<P, T>,
    ) -> Result<T, UpdateError> {
        let result = table.slots.get_word(index).update_state(|observed| {
            let copy = shard.create_slot_entry(table, index, (self.hash, self.key));
            copy.store.get_first_member().restore_word(Some(observed.get_value()));
            let result = operation(KeyState::Entry(&copy), None)?;
            let now = time();
            let ledger = copy.store.get_first_member().export_ledger(now);
            observed.swap_state(copy.take_word(now).ok_or(UpdateError::NeedsLedger)?)?;
            shard.raise_sequence(copy.store.get_sequence());
            if let Some(ledger) = ledger {
                shard.change_records(|shard| {
                    shard.key_ledgers.insert_ledger(index, Box::new(ledger))
                });
            }
            Ok(result)
        });
        result.or_else(|_| {
            operation(
                KeyState::Entry(&shard.promote_slot(table, index, (self.hash, self.key))),
                None,
            )
        })
    }

    /// The key as it would be under the supplied policy.
    fn convert_copy(&self, state: &KeyState<P>, now: u64, time: ReadTime) -> KeyEntry<P> {
        let (policy, state_id) = (
            self.policy.as_ref().expect("only a supplied policy converts a read"),
            self.limiter.table.get_state_id(self.hash),
        );
        let unix_time = self.limiter.timeline.get_unix_time(now);
        state.read_store(state_id, |store| {
            let members = store.iter_members().enumerate().map(|(index, member)| {
                let (saved, next) = (
                    member.save_member(now, time).expect(LOCKED),
                    policy.get_member_algorithm(index),
                );
                saved
                    .algorithm
                    .convert_saved_state(
                        &saved.state,
                        &next,
                        RestoreTime { now, unix_time, age: 0 },
                        false,
                    )
                    .state
            });
            let (states, sequence): (Vec<_>, _) = (members.collect(), store.get_sequence());
            let copy = KeyEntry::new(
                policy,
                state.get_plan(),
                now,
                |index| Origin::Saved { state: &states[index], is_key: true },
                state_id,
                sequence,
            );
            copy.store.void_grants(sequence);
            copy.store.extend_pause(store.get_pause_end());
            copy.store.share_server(store);
            copy
        })
    }

    /// Also returns the state to insert, if `operation` changes it or it has a pause of its own.
    #[inline(always)]
    fn run_on_new_key<T>(
        &self,
        shard: &ShardGuard<'_, K, P, S>,
        access: Access,
        [now, paused_until]: [u64; 2],
        operation: impl Operation<P, T>,
    ) -> (T, Option<NewState<P>>) {
        let listed = if let Access::Adjustment { plan, .. } = access {
            self.limiter.table.plans.get_policy(plan)
        } else {
            None
        };
        let supplied = self.policy.as_ref().or(listed);
        let policy = supplied.unwrap_or(&shard.default.policy);
        let plan = shard.select_plan(supplied.filter(|_| access != Access::Read));
        let mut debts = shard.get_initial_debts(self.key, now);
        debts.paused_until = debts.paused_until.max(paused_until);
        if let Access::Request { permits } = access
            && debts.get_repayment_time() > now
            && !KeyEntry::new(policy, plan, now, debts.get_origins(), 1, 0)
                .store
                .fits_now(permits, Some(now))
        {
            // A key that is refused is not inserted, so it would start from as many permits again.
            debts
                .members
                .iter_mut()
                .filter(|debt| debt.permits > 0)
                .for_each(|debt| debt.permits = u64::MAX);
        }
        if matches!(access, Access::Request { .. })
            && debts.paused_until <= now
            && let Some(new_word) =
                shard.create_word(policy, plan, now, Origin::Key(debts.members[0]))
            && let word = AtomicState::new(new_word.value)
            && let sequence = AtomicU64::new(shard.sequence.max(new_word.min_sequence))
            && let Some(inline) = InlineKey::new(&word, policy, plan, &sequence)
            && let Ok(result) = operation(KeyState::Inline(inline), Some(now))
        {
            let value = word.load_state().expect(LOCKED).get_value();
            let state = NewState::Inline(NewWord { value, ..new_word });
            return (result, (value != new_word.value).then_some(state));
        }
        let entry =
            shard.create_entry((self.hash, self.key), policy, plan, now, debts.get_origins());
        entry.store.extend_pause(if debts.paused_until > now { debts.paused_until } else { 0 });
        let (initial_debts, result) =
            (entry.get_debts(now), operation(KeyState::Entry(&entry), Some(now)).expect(LOCKED));
        let is_kept = access != Access::Read
            && (paused_until > now
                || entry.get_plan() == PINNED_PLAN
                || entry.store.server.is_set()
                || entry.get_debts(now) != initial_debts);
        (result, is_kept.then(|| NewState::Boxed(Arc::new(entry))))
    }
}
