//! A key's state, as a word or as an entry. Only [`ShardTable::get_state`] tells which it is.

use std::sync::atomic::Ordering::Acquire;

use super::entry::{Debts, KeyEntry};
use super::plans::{DEFAULT_PLAN, Plan, PlanList};
use super::shard::ShardTable;
use crate::algorithm::InlineAlgorithm;
use crate::policy::Policy;
use crate::state::{AtomicState, ObservedState};
use crate::store::{LockMode, ReadTime, Store};
use crate::sync::AtomicU64;

pub const LOCKED: &str = "a key is only moved or evicted under its shard's lock";

pub enum KeyState<'a, P: Policy> {
    Inline(InlineKey<'a, P>),
    Entry(&'a KeyEntry<P>),
}

/// A key whose whole state is one word.
pub struct InlineKey<'a, P> {
    pub word: &'a AtomicState,
    pub observed: ObservedState<'a>,
    pub policy: &'a P,
    pub algorithm: InlineAlgorithm<'a>,
    pub plan: Plan,
    /// The shard's sequence, and its value before the decision.
    pub shard_sequence: &'a AtomicU64,
    pub sequence: u64,
}

impl<'a, P: Policy> InlineKey<'a, P> {
    /// `None` if the word is retired, or the policy needs more than a word.
    #[inline(always)]
    pub fn new(
        word: &'a AtomicState,
        policy: &'a P,
        plan: Plan,
        shard_sequence: &'a AtomicU64,
    ) -> Option<Self> {
        let (algorithm, observed) = (policy.as_inline()?, word.load_state().ok()?);
        // Pairs with `Shard::raise_sequence`.
        let sequence = shard_sequence.load(Acquire);
        Some(Self { word, observed, policy, algorithm, plan, shard_sequence, sequence })
    }
}

impl<K, P: Policy> ShardTable<K, P> {
    /// The state of a live slot. `None` if it has been moved or evicted, which a holder of the
    /// shard's lock never sees.
    #[inline(always)]
    pub fn get_state<'a>(
        &'a self,
        plans: &'a PlanList<P>,
        index: usize,
        word: &'a AtomicState,
    ) -> Option<KeyState<'a, P>> {
        let inline = match self.get_plan(index) {
            DEFAULT_PLAN => {
                InlineKey::new(word, &self.default.policy, DEFAULT_PLAN, &self.sequence)
            }
            plan => plans
                .get_policy(plan)
                .and_then(|policy| InlineKey::new(word, policy, plan, &self.sequence)),
        };
        match inline {
            Some(key) => Some(KeyState::Inline(key)),
            None => {
                let entry = &**self.get_entry(index)?;
                super::memory::prefetch_value(entry);
                Some(KeyState::Entry(entry))
            }
        }
    }

    /// The index, key and state of each live slot, for the holder of the shard's lock.
    pub fn iter_states<'a>(
        &'a self,
        plans: &'a PlanList<P>,
    ) -> impl Iterator<Item = (usize, &'a K, KeyState<'a, P>)> {
        self.slots.iter_keys().map(
            #[inline(always)]
            |(index, key, word)| (index, key, self.get_state(plans, index, word).expect(LOCKED)),
        )
    }
}

impl<P: Policy> KeyState<'_, P> {
    #[inline(always)]
    pub fn get_plan(&self) -> Plan {
        match self {
            Self::Inline(key) => key.plan,
            Self::Entry(entry) => entry.get_plan(),
        }
    }

    #[inline(always)]
    pub fn has_policy(&self, policy: &P, time: ReadTime) -> bool {
        match self {
            Self::Inline(key) => key.policy == policy,
            Self::Entry(entry) => policy.is_policy_of(&entry.store.members, time),
        }
    }

    #[inline(always)]
    pub fn get_pause_end(&self) -> u64 {
        match self {
            Self::Inline(_) => 0,
            Self::Entry(entry) => entry.store.get_pause_end(),
        }
    }

    /// Whether it has been as good as unused since `time`, whatever its pause.
    #[inline(always)]
    pub fn is_unused(&self, time: u64, now: u64) -> bool {
        match self {
            Self::Inline(key) => key.observed.get_value() <= key.algorithm.get_position(time),
            Self::Entry(entry) => entry.is_unused(time, now),
        }
    }

    pub fn get_debts(&self, now: u64) -> Debts {
        match self {
            Self::Inline(key) => {
                Debts::from_first(key.algorithm.get_debt(key.observed.get_value(), now))
            }
            Self::Entry(entry) => entry.get_debts(now),
        }
    }

    /// Retires the state if it has been as good as unused since `time`, and is not charged meanwhile.
    /// Returns the end of its pause, which must not be after `max_pause_end`.
    #[inline(always)]
    pub fn evict_unused(
        self,
        [time, now]: [u64; 2],
        max_pause_end: u64,
        lock_mode: LockMode,
    ) -> Option<u64> {
        // An entry is checked twice, so that no decision meets a key in use retired.
        if self.get_pause_end() > max_pause_end || !self.is_unused(time, now) {
            return None;
        }
        let is_unused = |debts: &Debts| {
            debts.paused_until <= max_pause_end
                && debts.members.iter().all(|debt| debt.repaid_at <= time)
        };
        match self {
            Self::Inline(mut key) => key.observed.retire_if_unchanged().is_ok().then_some(0),
            Self::Entry(entry) => {
                let is_unused =
                    |debts: &Debts| is_unused(debts) && entry.store.server.get_expiry() <= time;
                Some(entry.evict_members(now, lock_mode, is_unused)?.paused_until)
            }
        }
    }

    /// Runs `read` on the entry's store, or on a copy of the word, so that it promotes nothing.
    pub fn read_store<T>(&self, state_id: u64, read: impl FnOnce(&Store<P>) -> T) -> T {
        match self {
            Self::Entry(entry) => read(&entry.store),
            Self::Inline(InlineKey { observed, policy, plan, sequence, .. }) => {
                let copy = KeyEntry::new(
                    *policy,
                    *plan,
                    0,
                    Debts::default().get_origins(),
                    state_id,
                    *sequence,
                );
                copy.store.void_grants(*sequence);
                copy.store.get_first_member().restore_word(Some(observed.get_value()));
                read(&copy.store)
            }
        }
    }
}
