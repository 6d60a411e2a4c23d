//! How a key's handle reaches a decision: one inlined attempt, then retries, then the shard's lock.

use std::borrow::Borrow;
use std::cell::Cell;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::KeyHandle;
use super::entry::{KeyEntry, PINNED_POLICY, SUPPLIED_POLICY, start_from_debts};
use super::shard::ShardTable;
use super::table::{NewState, ShardGuard};
use crate::algorithm::{InlineAlgorithm, Origin, Request, Reservation};
use crate::clock::Clock;
#[cfg(feature = "http")]
use crate::limiter::limit::Limit;
use crate::outcome::{Denied, Grant};
use crate::policy::Policy;
use crate::state::{AtomicState, Retired, UpdateError};
use crate::store::{Attempt, ReadTime};

impl<K, Q, P, C, S> KeyHandle<'_, K, Q, P, C, S>
where
    K: Hash + Eq + Clone + Borrow<Q>,
    Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    P: Policy,
    C: Clock,
    S: BuildHasher,
{
    #[inline(always)]
    fn create_inline_grant(&self, reservation: Reservation, permits: u64, sequence: u64) -> Grant {
        let stamp = self.limiter.table.get_state_id(self.hash).wrapping_add(sequence);
        Grant::new(stamp, reservation.due, reservation.delay, permits, reservation.receipt)
    }

    /// Whether an inline word, which has the default policy, can serve this handle.
    #[inline(always)]
    pub(super) fn accepts_default(&self, default: &P) -> bool {
        self.policy.as_ref().is_none_or(|policy| policy == default)
    }

    /// The algorithm of an inline word, if one can serve this handle.
    #[inline(always)]
    pub(super) fn get_inline_algorithm<'a>(&self, default: &'a P) -> Option<InlineAlgorithm<'a>> {
        default.as_inline().filter(|_| self.accepts_default(default))
    }

    /// Whether `entry` has the policy that a call needs. Only a charge restores the default.
    #[inline(always)]
    pub(super) fn accepts_entry(
        &self,
        entry: &KeyEntry<P>,
        is_charge: bool,
        time: ReadTime<'_>,
    ) -> bool {
        match &self.policy {
            _ if entry.get_policy_version() == PINNED_POLICY => true,
            Some(policy) => policy.is_policy_of(&entry.store.members, time),
            None => !is_charge || entry.get_policy_version() != SUPPLIED_POLICY,
        }
    }

    /// Starts the key afresh from `debts`, whose times count from now, and from a pause.
    #[cfg(feature = "redis")]
    pub(crate) fn replace_state(&self, debts: super::entry::Debts, paused_for: u64) {
        self.limiter.reset(self.key);
        let (mut shard, now) = (self.lock_shard(), self.limiter.timeline.read_time());
        let debts = debts.map(|debt| crate::algorithm::Debt {
            repaid_at: now.saturating_add(debt.repaid_at),
            ..debt
        });
        if shard.find_slot(self.hash, self.key).is_none() {
            let entry = shard.create_entry(
                (self.hash, self.key),
                self.policy.as_ref(),
                now,
                start_from_debts(debts),
            );
            let pause = crate::store::Adjustment::Pause { duration: paused_for };
            let _never_evicted = entry.store.apply_adjustment(pause, &|| now);
            shard.insert_key(self.hash, self.key.to_owned(), NewState::Boxed(Arc::new(entry)), now);
        }
    }

    pub(super) fn lock_shard(&self) -> ShardGuard<'_, K, P, S> {
        self.limiter.table.lock_shard(self.limiter.table.get_shard_index(self.hash))
    }

    /// One attempt on a known key, then the rest out of line. After a grant from an inline word,
    /// `observe` may get the algorithm, the new word and the time.
    #[inline(always)]
    pub(super) fn try_acquire_observed(
        &self,
        permits: u64,
        as_of: Option<u64>,
        observe: impl FnOnce(InlineAlgorithm, u64, u64),
    ) -> Result<Grant, Denied> {
        let keys = &self.limiter.table;
        let (mut had_conflict, mut has_slot) = (false, true);
        if permits > 0
            && let Some(table) = keys.tables.load_cell(keys.get_shard_index(self.hash))
        {
            if self.expects_entry(&table) {
                table.prefetch_entries(self.hash);
            }
            let slot = table.slots.find_key(
                self.hash,
                #[inline(always)]
                |stored| stored.borrow() == self.key,
            );
            has_slot = slot.is_some();
            if let Some((_, word)) = slot
                && let Some(algorithm) = table.default.policy.as_inline()
                && let Ok(mut observed) = word.load_state()
            {
                let now = match as_of {
                    Some(now) => now,
                    None => self.limiter.timeline.read_time(),
                };
                if now < keys.next_sweep_at.load(Relaxed)
                    && self.accepts_default(&table.default.policy)
                {
                    let sequence = table.sequence.load(Relaxed);
                    match algorithm.try_reserve(&mut observed, now, Request::new(permits, 0)) {
                        Ok(Ok(reservation)) => {
                            observe(algorithm, observed.get_value(), now);
                            return Ok(self.create_inline_grant(reservation, permits, sequence));
                        }
                        Ok(Err(denied)) => return Err(denied),
                        Err(error) => had_conflict = error == UpdateError::Conflict,
                    }
                }
            } else if let Some((index, _)) = slot
                && self.expects_entry(&table)
                && let Some((decision, now)) = self.try_entry_once(&table, index, permits, as_of)
            {
                drop(table);
                self.limiter.sweep_if_due(now);
                return decision;
            }
        }
        // A copy, so that the handle itself can stay in registers.
        { *self }.reserve_on_slow_path(Request::retry(permits, had_conflict), has_slot)
    }

    /// An inline key with an entry is rare, unless its caller supplies a policy.
    #[inline(always)]
    fn expects_entry(&self, table: &ShardTable<K, P>) -> bool {
        table.default.policy.as_inline().is_none() || self.policy.is_some()
    }

    /// The decision and its time, if one attempt on the slot's entry reaches one.
    #[inline(always)]
    fn try_entry_once(
        &self,
        table: &ShardTable<K, P>,
        index: usize,
        permits: u64,
        as_of: Option<u64>,
    ) -> Option<(Result<Grant, Denied>, u64)> {
        let time = self.limiter.timeline.get_reader();
        let entry = table.get_entry(index).filter(|entry| {
            !entry.has_uncounted_migrations() && self.accepts_entry(entry, true, &time)
        })?;
        let now = Cell::new(as_of.unwrap_or(0));
        let attempt = match as_of {
            None => entry.store.attempt_request(permits, false, self.record_time(&now)),
            Some(now) => entry.store.attempt_request(permits, false, move || now),
        };
        match attempt {
            Attempt::Granted(grant) => Some((Ok(grant), now.get())),
            Attempt::Refused(denied) => Some((Err(denied), now.get())),
            _ => None,
        }
    }

    /// A reader of the clock that keeps its last timestamp, for the sweep that follows a call.
    #[inline(always)]
    pub(super) fn record_time(&self, last_time: &Cell<u64>) -> impl Fn() -> u64 + Copy {
        let timeline = &self.limiter.timeline;
        #[inline(always)]
        move || {
            let now = timeline.read_time();
            last_time.set(now);
            now
        }
    }

    /// As `try_acquire_n`, but returns the status that the grant left, if `needs_status` is set.
    #[cfg(feature = "http")]
    #[inline(always)]
    pub(crate) fn try_acquire_with_status(
        &self,
        permits: u64,
        needs_status: bool,
    ) -> Result<Option<crate::algorithm::QuotaStatus>, Denied> {
        let mut status = None;
        self.try_acquire_observed(permits, None, |algorithm, word, now| {
            status = needs_status.then(|| algorithm.get_status(word, now));
        })?;
        Ok(status.or_else(|| needs_status.then(|| { *self }.get_quota())))
    }

    /// Everything but the first attempt. `has_slot` is false after a failed lookup.
    #[inline(never)]
    pub(super) fn reserve_on_slow_path(
        &self,
        request: Request,
        has_slot: bool,
    ) -> Result<Grant, Denied> {
        if request.permits == 0 {
            return self.read_store(|store, time| store.try_reserve(request, time));
        }
        let last_time = Cell::new(request.as_of.unwrap_or(0));
        let time = self.record_time(&last_time);
        let mut grown_entry = None;
        let attempt = |table: &ShardTable<K, P>, index, word: &AtomicState| {
            if let Some(algorithm) = table.default.policy.as_inline() {
                let sequence = table.sequence.load(Relaxed);
                if !self.accepts_default(&table.default.policy) && word.load_state().is_ok() {
                    return None;
                }
                match algorithm.reserve_with_retries(word, &request, time) {
                    Ok(decision) => {
                        return Some(decision.map(|reservation| {
                            self.create_inline_grant(reservation, request.permits, sequence)
                        }));
                    }
                    Err(UpdateError::Retired) => {}
                    Err(_) => return None,
                }
            }
            let entry =
                table.get_entry(index).filter(|entry| self.accepts_entry(entry, true, &time))?;
            let decision = entry.store.try_reserve(request, &time).ok()?;
            grown_entry = entry.has_uncounted_migrations().then(|| Arc::clone(entry));
            Some(decision)
        };
        let decision =
            has_slot.then(|| self.limiter.table.with_slot(self.hash, self.key, attempt)).flatten();
        if let Some(entry) = grown_entry {
            self.lock_shard().update_entry_bytes(&entry, last_time.get());
        }
        let decision = decision.unwrap_or_else(|| self.reserve_locked(request, &time));
        self.limiter.sweep_if_due(last_time.get());
        decision
    }

    fn reserve_locked(
        &self,
        mut request: Request,
        time: &impl Fn() -> u64,
    ) -> Result<Grant, Denied> {
        let mut shard = self.lock_shard();
        let (slot, now) = (shard.find_slot(self.hash, self.key), time());
        if slot.is_none() {
            // The debts that a new key starts from bound its use from now on, and not earlier.
            request.as_of = Some(now);
        }
        if let Some(algorithm) = self.get_inline_algorithm(&shard.default.policy) {
            let new_word = AtomicState::new(0);
            if slot.is_none() {
                new_word.restore_state(
                    algorithm
                        .create_word(now, Origin::Key(shard.get_initial_debts(self.key, now)[0])),
                );
            }
            let word =
                slot.as_ref().map_or(&new_word, |(table, index)| table.slots.get_word(*index));
            if let Ok(decision) = algorithm.reserve_with_retries(word, &request, time) {
                let grant = self.create_inline_grant(decision?, request.permits, shard.sequence);
                if let (None, Ok(observed)) = (&slot, new_word.load_state()) {
                    shard.insert_key(
                        self.hash,
                        self.key.to_owned(),
                        NewState::Inline(observed.get_value()),
                        now,
                    );
                }
                return Ok(grant);
            }
        }
        let operation = |entry: &KeyEntry<P>| entry.store.try_reserve(request, time);
        self.run_locked(shard, true, now, operation, Result::is_ok)
    }

    /// Runs `operation` on the key's entry, which it promotes or creates. A new one is inserted if
    /// `should_keep` accepts the result.
    pub(super) fn run_locked<T>(
        &self,
        mut shard: ShardGuard<'_, K, P, S>,
        is_charge: bool,
        now: u64,
        operation: impl Fn(&KeyEntry<P>) -> Result<T, Retired>,
        should_keep: impl Fn(&T) -> bool,
    ) -> T {
        const LOCKED: &str = "an entry is only evicted under its shard's lock";
        if let Some((table, index)) = shard.find_slot(self.hash, self.key) {
            let entry = shard.promote_slot(&table, index, (self.hash, self.key), now);
            if is_charge || self.policy.is_some() {
                shard.apply_policy(&entry, self.policy.as_ref(), &|| {
                    self.limiter.timeline.read_time()
                });
            }
            let result = operation(&entry).expect(LOCKED);
            shard.update_entry_bytes(&entry, now);
            return result;
        }
        let entry = shard.create_entry(
            (self.hash, self.key),
            self.policy.as_ref(),
            now,
            start_from_debts(shard.get_initial_debts(self.key, now)),
        );
        let result = operation(&entry).expect(LOCKED);
        if should_keep(&result) {
            shard.insert_key(self.hash, self.key.to_owned(), NewState::Boxed(Arc::new(entry)), now);
        }
        result
    }
}
