//! Saves and restores a key table, one shard or one key at a time.

mod overflow;

use std::fmt;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use self::overflow::SavedOverflow;
use super::KeyedLimiter;
use super::entry::{Debts, KeyEntry};
use super::guard::{NewState, ShardGuard};
use super::overflow::Overflow;
use super::plans::{DEFAULT_PLAN, PINNED_PLAN};
use super::state::KeyState;
use crate::algorithm::saved::{MAX_VALUE, RestoreTime, SavedMember, get_time_left};
use crate::algorithm::{Algorithm, Debt, Origin};
use crate::clock::Clock;
use crate::error::ConfigError;
use crate::policy::{AnyPolicy, Policy, list_members};
use crate::snapshot::format::{Envelope, Limits};
use crate::snapshot::{SavedLimit, SnapshotOrigin, check_member_count};
use crate::store::{Adjustment, LockMode};

/// A [`KeyedLimiter`]'s keys with their states. [`Snapshot`](crate::Snapshot) describes its use.
#[derive(Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub struct KeyedSnapshot<K>(Envelope<SavedTable<K>>);

// The keys are left out, since they may be secrets.
impl<K> fmt::Debug for KeyedSnapshot<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyedSnapshot")
            .field("key_count", &self.0.0.keys.len())
            .finish_non_exhaustive()
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SavedTable<K> {
    origin: SnapshotOrigin,
    /// The default policy's members.
    pub policies: Vec<AnyPolicy>,
    overflow: Option<SavedOverflow>,
    keys: Vec<SavedKey<K>>,
}

#[derive(Clone, Serialize, Deserialize)]
struct SavedKey<K> {
    key: K,
    own_policy: Option<Box<OwnPolicy>>,
    /// The permits that it owed under earlier plans, and the time until they are repaid.
    earlier_debt: Option<(u64, u64)>,
    limit: SavedLimit,
}

#[derive(Clone, Serialize, Deserialize)]
struct OwnPolicy {
    is_pinned: bool,
    policies: Vec<AnyPolicy>,
}

impl<K> SavedKey<K> {
    fn get_policies<'a>(&'a self, default: &'a [AnyPolicy]) -> &'a [AnyPolicy] {
        self.own_policy.as_ref().map_or(default, |own| &own.policies)
    }

    /// Whether, after `time`, it has more than the states of its members.
    fn needs_entry(&self, time: RestoreTime) -> bool {
        self.is_pinned()
            || self.limit.paused_for.max(self.earlier_debt.map_or(0, |(_, repaid_in)| repaid_in))
                > time.age
    }

    /// Gives `entry` the pause and the earlier debt.
    fn restore_entry<P: Policy>(&self, entry: &KeyEntry<P>, time: RestoreTime) {
        if let Some((permits, repaid_in)) =
            self.earlier_debt.filter(|(_, repaid_in)| *repaid_in > time.age)
        {
            entry.raise_earlier_debt(
                Debt { permits, repaid_at: time.now.saturating_add(repaid_in - time.age) },
                time.now,
            );
        }
        if let Some(duration) = self.limit.get_remaining_pause(time) {
            let _never_evicted =
                entry.store.apply_adjustment(Adjustment::Pause { duration }, &|| time.now);
        }
    }

    fn is_pinned(&self) -> bool {
        self.own_policy.as_ref().is_some_and(|own| own.is_pinned)
    }
}

impl<K> Limits for SavedTable<K> {
    const FORMAT: &str = "atomic-limiter/keyed";

    fn sum_values(&self) -> u64 {
        let own_values = self
            .overflow
            .as_ref()
            .map_or(0, SavedOverflow::sum_values)
            .wrapping_add(self.origin.sum_values());
        self.keys
            .iter()
            .flat_map(|key| {
                [
                    key.limit.sum_values(),
                    key.earlier_debt.map_or(0, |(permits, time)| permits.wrapping_add(time)),
                ]
            })
            .fold(own_values, u64::wrapping_add)
    }

    fn is_valid(&self) -> bool {
        let is_valid = |key: &SavedKey<K>| {
            key.limit.states.len() == self.policies.len()
                && key.limit.is_valid_for(key.get_policies(&self.policies))
        };
        self.keys.iter().all(is_valid)
            && self.overflow.iter().all(|overflow| overflow.is_valid_for(self.policies.len()))
    }
}

/// What holds for every key of one restore.
struct TableRestore<'a> {
    origin: SnapshotOrigin,
    policies: &'a [AnyPolicy],
    is_repeated: bool,
    /// What evicted keys had used before the restore, which itself may evict more.
    live_overflow: Option<Overflow>,
}

/// The state of a key with these debts.
fn save_debts(policy: &impl Policy, debts: &Debts, now: u64) -> SavedLimit {
    let save_debt = |(member, debt): (AnyPolicy, &_)| {
        member.0.save_member(member.0.create_state(now, Origin::Key(*debt)), now).state
    };
    SavedLimit {
        paused_for: 0,
        states: list_members(*policy).zip(&debts.members).map(save_debt).collect(),
    }
}

fn convert_limit(
    limit: &SavedLimit,
    policies: &[AnyPolicy],
    next: &impl Policy,
    time: RestoreTime,
) -> Vec<SavedMember> {
    let members = policies.iter().zip(&limit.states).zip(list_members(*next));
    members
        .map(|((policy, state), next)| policy.0.convert_saved_state(state, &next.0, time, true))
        .collect()
}

impl<K: Hash + Eq + Clone, P: Policy, C: Clock, S: BuildHasher> KeyedLimiter<K, P, C, S> {
    /// Copies every key that has not recovered or has a policy set, while decisions go on.
    #[must_use]
    pub fn create_snapshot(&self) -> KeyedSnapshot<K> {
        KeyedSnapshot(Envelope(self.save_table(K::clone)))
    }

    /// Adds what each key of `snapshot` had used, less what it has regained since.
    ///
    /// # Errors
    /// If the snapshot's tuple has another length, or a key's own policy is not a `P`. Nothing has
    /// changed then.
    pub fn restore_snapshot(&self, snapshot: KeyedSnapshot<K>) -> Result<(), ConfigError> {
        let table = snapshot.0.0;
        check_member_count::<P>(&table.policies)?;
        let mut own_policies = table.keys.iter().filter_map(|key| key.own_policy.as_ref());
        if let Some(own) = own_policies.find(|own| Self::convert_policy(own).is_none()) {
            let cause = format!(
                "a key has the policy {:?}, which a limiter with {:?} cannot hold",
                own.policies,
                self.get_policy()
            );
            return Err(ConfigError::new("snapshot", cause));
        }
        self.restore_table(table, |key| key);
        Ok(())
    }

    fn convert_policy(own: &OwnPolicy) -> Option<P> {
        P::from_algorithms(|index| own.policies[index].0)
    }

    pub(crate) fn save_table<T>(&self, convert_key: impl Fn(&K) -> T) -> SavedTable<T> {
        let time = || self.timeline.read_time();
        let (default, now) = (self.get_policy(), time());
        let origin = SnapshotOrigin::new(self.table.state_id, &self.timeline, now);
        let policies: Vec<_> = list_members(default).collect();
        let (mut keys, mut first_key) = (Vec::with_capacity(self.len()), None);
        for shard in self.table.iter_shards() {
            let Some(table) = &shard.table else { continue };
            for (_, key, state) in table.iter_states(&self.table.plans) {
                let (is_pinned, has_own_plan) =
                    (state.get_plan() == PINNED_PLAN, state.get_plan() != DEFAULT_PLAN);
                if !is_pinned && state.get_pause_end() <= now && state.is_unused(now, now) {
                    continue;
                }
                let earlier_debt = if let KeyState::Entry(entry) = state {
                    entry.get_earlier_debt()
                } else {
                    Debt::default()
                };
                let earlier_debt = (earlier_debt.repaid_at > now).then(|| {
                    (
                        earlier_debt.permits.min(MAX_VALUE),
                        get_time_left(earlier_debt.repaid_at, now),
                    )
                });
                // Even the default differs while `set_policy` is under way.
                let (own, limit) = match state {
                    KeyState::Inline(key) => {
                        let states = vec![key.algorithm.save_word(key.observed.get_value(), now)];
                        (
                            (has_own_plan || *key.policy != default)
                                .then(|| list_members(*key.policy).collect()),
                            SavedLimit { paused_for: 0, states },
                        )
                    }
                    KeyState::Entry(entry) => {
                        let (own, limit) = SavedLimit::save_store(&entry.store, now, &time);
                        ((has_own_plan || own != policies).then_some(own), limit)
                    }
                };
                let own_policy = own.map(|policies| OwnPolicy { is_pinned, policies });
                first_key.get_or_insert_with(|| key.clone());
                keys.push(SavedKey {
                    key: convert_key(key),
                    own_policy: own_policy.map(Box::new),
                    earlier_debt,
                    limit,
                });
            }
        }
        // After the keys, so that one that is evicted meanwhile is in either.
        let overflow =
            SavedOverflow::save_cells(&self.table.overflow, first_key.as_ref(), &policies, now);
        SavedTable { origin, policies, overflow, keys }
    }

    /// Every policy in `table` has the members of a `P`.
    pub(crate) fn restore_table<T>(&self, table: SavedTable<T>, convert_key: impl Fn(T) -> K) {
        let SavedTable { origin, policies, overflow, keys } = table;
        let now = self.timeline.read_time();
        let restore = TableRestore {
            origin,
            policies: &policies,
            is_repeated: origin.record_restore(self.table.state_id, &self.last_restored),
            live_overflow: self
                .table
                .overflow
                .has_debts(now)
                .then(|| self.table.overflow.copy_cells()),
        };
        let convert = |SavedKey { key, own_policy, earlier_debt, limit }| SavedKey {
            key: convert_key(key),
            own_policy,
            earlier_debt,
            limit,
        };
        let is_known = |saved: &SavedKey<K>| {
            self.table
                .with_state(self.table.compute_hash(&saved.key), &saved.key, |_| Ok(()))
                .is_some()
        };
        // Known keys come first, since inserting the others could evict them.
        let has_keys = !self.is_empty();
        let mut unknown_keys = Vec::new();
        let keys_per_shard = keys.len().min(self.max_keys()) / self.table.shards.len();
        for index in (0..self.table.shards.len()).filter(|_| keys_per_shard > 0) {
            self.table.lock_shard(index).reserve_slots(keys_per_shard);
        }
        let mut keys = keys.into_iter().map(convert).peekable();
        if let Some(overflow) = overflow {
            let (first_key, time) =
                (keys.peek().map(|saved| &saved.key), origin.read_restore_time(&self.timeline));
            let bind_policy =
                |policy: &AnyPolicy| policy.0.bind_clock(|| self.timeline.get_wall_clock());
            overflow.restore_cells(
                &self.table,
                first_key,
                &policies.iter().map(bind_policy).collect::<Vec<_>>(),
                time,
            );
        }
        for saved in keys {
            match has_keys && !is_known(&saved) {
                true => unknown_keys.push(saved),
                false => self.restore_key(saved, &restore),
            }
        }
        unknown_keys.into_iter().for_each(|saved| self.restore_key(saved, &restore));
        // Keys that had recovered took no slot.
        for mut shard in
            self.table.iter_shards().filter(|shard| shard.key_count < keys_per_shard / 2)
        {
            shard.rebuild_table(shard.key_count);
        }
    }

    fn restore_key(&self, saved: SavedKey<K>, restore: &TableRestore) {
        let hash = self.table.compute_hash(&saved.key);
        let mut shard = self.table.lock_shard(self.table.get_shard_index(hash));
        let time = restore.origin.read_restore_time(&self.timeline);
        let own_policy = saved
            .own_policy
            .as_deref()
            .and_then(Self::convert_policy)
            .map(|policy| policy.bind_timeline(&self.timeline));
        let key_restore = KeyRestore { table: restore, hash, own_policy, time };
        if let Some(debts) =
            key_restore.add_to_known_key(&mut shard, &saved, &|| self.timeline.read_time())
        {
            key_restore.insert_key(&mut shard, saved, &debts);
        }
    }
}

struct KeyRestore<'a, P> {
    table: &'a TableRestore<'a>,
    hash: u64,
    own_policy: Option<P>,
    time: RestoreTime,
}

impl<P: Policy> KeyRestore<'_, P> {
    /// If the key has no slot afterwards, returns the debts that it starts from.
    fn add_to_known_key<K: Hash + Eq + Clone, S: BuildHasher>(
        &self,
        shard: &mut ShardGuard<'_, K, P, S>,
        saved: &SavedKey<K>,
        read_time: crate::store::ReadTime,
    ) -> Option<Debts> {
        let Some((table, index)) = shard.find_slot(self.hash, &saved.key) else {
            let mut debts = Debts::default();
            if let Some(overflow) = &self.table.live_overflow {
                overflow.load_debts(
                    &saved.key,
                    &mut debts,
                    &shard.default.debt_policy,
                    self.time.now,
                );
            }
            return Some(debts);
        };
        let (policies, now, is_repeated) =
            (saved.get_policies(self.table.policies), self.time.now, self.table.is_repeated);
        let state = table.get_state(&shard.owner.plans, index, table.slots.get_word(index))?;
        let (plan, has_saved_policy) = (
            state.get_plan(),
            state.has_policy(&self.own_policy.unwrap_or(shard.default.policy), read_time),
        );
        match state {
            KeyState::Inline(key) if has_saved_policy && !saved.needs_entry(self.time) => {
                let member = &convert_limit(&saved.limit, policies, key.policy, self.time)[0];
                let _never_retired = key.word.update_state(|observed| match observed.get_value() {
                    word if is_repeated && word > key.algorithm.get_position(now) => Ok(()),
                    word => {
                        observed.swap_state(key.algorithm.add_saved_state(word, now, &member.state))
                    }
                });
                return None;
            }
            state => {
                if !has_saved_policy
                    && shard.evict_states(&table, [(index, state)], [now, now], LockMode::Wait) > 0
                {
                    return Some(Debts::default());
                }
            }
        }
        let entry = shard.promote_slot(&table, index, (self.hash, &saved.key));
        if saved.is_pinned() && plan != PINNED_PLAN {
            shard.apply_policy(&entry, self.hash, self.own_policy.as_ref(), read_time);
            entry.set_plan(PINNED_PLAN, shard.owner.get_state_id(self.hash));
        }
        saved.limit.restore_store(policies, &entry.store, self.time, is_repeated, read_time);
        saved.restore_entry(&entry, self.time);
        shard.recount_slot(&table, index, now);
        None
    }

    fn insert_key<K: Hash + Eq + Clone, S: BuildHasher>(
        &self,
        shard: &mut ShardGuard<'_, K, P, S>,
        saved: SavedKey<K>,
        debts: &Debts,
    ) {
        let (policy, now) = (self.own_policy.unwrap_or(shard.default.policy), self.time.now);
        let mut members = convert_limit(
            &saved.limit,
            saved.get_policies(self.table.policies),
            &policy,
            self.time,
        );
        if debts.get_repayment_time() > now {
            for (member, state) in members.iter_mut().zip(save_debts(&policy, debts, now).states) {
                member.state = state.merge_with(&member.state);
            }
        } else if members.iter().all(|member| member.has_recovered) && !saved.needs_entry(self.time)
        {
            return;
        }
        let get_origin =
            |index: usize| Origin::Saved { state: &members[index].state, is_key: true };
        let state = match saved.needs_entry(self.time) {
            true => {
                let plan = if saved.is_pinned() {
                    PINNED_PLAN
                } else {
                    shard.select_plan(self.own_policy.as_ref())
                };
                let entry =
                    shard.create_entry((self.hash, &saved.key), &policy, plan, now, get_origin);
                saved.restore_entry(&entry, self.time);
                NewState::Boxed(Arc::new(entry))
            }
            false => shard.create_state(
                (self.hash, &saved.key),
                self.own_policy.as_ref(),
                now,
                get_origin,
            ),
        };
        shard.insert_key(self.hash, saved.key, state, now);
    }
}
