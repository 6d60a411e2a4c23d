//! How a key's handle reaches a decision: one inlined attempt, and then the general path.

use std::borrow::Borrow;
use std::cell::Cell;
use std::hash::{BuildHasher, Hash};
use std::sync::atomic::Ordering::Relaxed;

use super::KeyHandle;
use super::entry::KeyEntry;
use super::lookup::Access;
use super::memory::CellGuard;
use super::plans::{DEFAULT_PLAN, tag_state_id};
use super::shard::ShardTable;
use super::state::{InlineKey, KeyState};
use crate::algorithm::{InlineAlgorithm, Request, Reservation};
use crate::clock::Clock;
use crate::outcome::{Denied, Grant};
use crate::policy::Policy;
use crate::state::{Retired, UpdateError};
use crate::store::multi::Probe;
use crate::store::{Attempt, ReadTime};

/// Where a lookup has found a key. If the key moves later, the word there is retired, as it may be during any call.
pub struct KeySlot<'a, K, P: Policy> {
    pub(super) table: CellGuard<'a, ShardTable<K, P>>,
    pub(super) index: usize,
}

impl<K, Q, P, C, S> KeyHandle<'_, K, Q, P, C, S>
where
    K: Hash + Eq + Clone + Borrow<Q>,
    Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    P: Policy,
    C: Clock,
    S: BuildHasher,
{
    #[inline(always)]
    fn create_inline_grant(
        &self,
        key: &InlineKey<P>,
        reservation: Reservation,
        permits: u64,
    ) -> Grant {
        let stamp = tag_state_id(self.limiter.table.get_state_id(self.hash), key.plan)
            .wrapping_add(key.sequence);
        let is_ordered = key.shard_sequence.load(Relaxed) == key.sequence;
        reservation.into_grant(stamp, permits, is_ordered)
    }

    #[inline(always)]
    pub(super) fn probe_state(
        &self,
        state: KeyState<P>,
        request: &Request,
        time: ReadTime,
    ) -> Result<Probe, Retired> {
        if let KeyState::Inline(key) = &state
            && let now = time()
            && key.algorithm.fits_now(key.observed.get_value(), now, request.permits)
        {
            return Ok(Probe::ready(now));
        }
        state.read_store(self.limiter.table.get_state_id(self.hash), |store| {
            store.probe_request(request, true, time)
        })
    }

    /// One attempt on a known key, then the rest out of line. `found` is from this key's probe. After a grant
    /// from an inline word, `observe` may get the algorithm, the new word and the time.
    #[inline(always)]
    pub(super) fn try_acquire_observed(
        &self,
        found: Option<KeySlot<'_, K, P>>,
        permits: u64,
        as_of: Option<u64>,
        observe: impl FnOnce(InlineAlgorithm, u64, u64),
    ) -> Result<Grant, Denied> {
        let keys = &self.limiter.table;
        let (mut had_conflict, mut has_slot) = (false, true);
        let found_index = found.as_ref().map(|slot| slot.index);
        if permits > 0
            && let Some(table) = match found {
                Some(slot) => Some(slot.table),
                None => keys.tables.try_load_cell(keys.get_shard_index(self.hash)),
            }
        {
            if self.expects_entry(&table) {
                table.prefetch_entries(self.hash);
            }
            let slot = match found_index {
                Some(index) => Some((index, table.slots.get_word(index))),
                None => table.slots.find_key(
                    self.hash,
                    #[inline(always)]
                    |stored| stored.borrow() == self.key,
                ),
            };
            has_slot = slot.is_some();
            let time = self.limiter.timeline.get_reader();
            let state = match slot {
                Some((index, word)) => table.get_state(&keys.plans, index, word),
                None => None,
            };
            match state {
                Some(ref state) if !self.accepts_state(state, DEFAULT_PLAN, &time) => {}
                Some(KeyState::Inline(mut key)) => {
                    let now = match as_of {
                        Some(now) => now,
                        None => time(),
                    };
                    if now < keys.next_sweep_at.load(Relaxed) {
                        match key.algorithm.try_reserve(
                            &mut key.observed,
                            now,
                            Request::new(permits, 0),
                        ) {
                            Ok(Ok(reservation)) => {
                                observe(key.algorithm, key.observed.get_value(), now);
                                return Ok(self.create_inline_grant(&key, reservation, permits));
                            }
                            Ok(Err(denied)) => return Err(denied),
                            Err(error) => had_conflict = error == UpdateError::Conflict,
                        }
                    }
                }
                Some(KeyState::Entry(entry)) => {
                    let attempt = match self.expects_entry(&table) {
                        true => self.try_entry_once(entry, permits, as_of),
                        false => {
                            let handle = *self;
                            crate::sync::run_cold(move || {
                                handle.try_entry_once(entry, permits, as_of)
                            })
                        }
                    };
                    if let Some((decision, now)) = attempt {
                        drop(table);
                        self.limiter.sweep_if_due(now);
                        return decision;
                    }
                }
                None => {}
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
        entry: &KeyEntry<P>,
        permits: u64,
        as_of: Option<u64>,
    ) -> Option<(Result<Grant, Denied>, u64)> {
        if entry.has_uncounted_migrations() {
            return None;
        }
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
        let request = &request;
        let reserve = move |state: KeyState<P>, created_at: Option<u64>| {
            // The debts that a new key starts from bound its use from then on, and not earlier.
            let request = Request { as_of: created_at.or(request.as_of), ..*request };
            Ok(match state {
                KeyState::Inline(key) => (key
                    .algorithm
                    .reserve_with_retries(key.word, &request, time)?)
                .map(|reservation| self.create_inline_grant(&key, reservation, request.permits)),
                KeyState::Entry(entry) => entry.store.try_reserve(request, &time)?,
            })
        };
        let decision = self.with_key_state(
            Access::Request { permits: request.permits },
            has_slot,
            &time,
            reserve,
        );
        self.limiter.sweep_if_due(last_time.get());
        decision.expect("a request waits for its lock")
    }
}
