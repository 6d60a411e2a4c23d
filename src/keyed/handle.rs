//! One key of a keyed limiter, seen as a limit of its own.

use std::borrow::Borrow;
use std::fmt;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::entry::{Debts, KeyEntry, PINNED_POLICY, start_from_debts};
use super::shard::ShardTable;
use super::{KeyHasher, KeyedLimiter};
use crate::algorithm::{QuotaStatus, Request};
use crate::clock::{Clock, DefaultClock, Timer};
use crate::limiter::erased::implement_rate_limiter;
use crate::limiter::implement_limiter_methods;
use crate::limiter::limit::Limit;
use crate::outcome::{Denied, Grant};
use crate::policy::Policy;
use crate::state::{AtomicState, Retired};
use crate::store::{Adjustment, Probe, ReadTime, Store};

/// What an operation will do to a key's store.
#[derive(Clone, Copy, PartialEq)]
enum Access {
    Read,
    /// Lowers a charge, if there is one.
    Refund,
    /// Raises a charge or pauses, under the policy that the key has.
    Raise,
}

/// One key of a [`KeyedLimiter`], with every method of a [`Limiter`](crate::Limiter). It is cheap
/// to make and to copy, and holds no lock.
///
/// Its `set_policy` gives the key a policy that stays until the key is
/// [reset](KeyedLimiter::reset), or evicted from a full table. It overrides `with_policy`.
///
/// ```
/// use atomic_limiter::{KeyedLimiter, Rate, TokenBucket};
///
/// let users: KeyedLimiter<String, _> = KeyedLimiter::new(TokenBucket::new(Rate::per_hour(100)));
/// let ann = users.select_key("ann");
/// let grant = ann.try_acquire_n(30)?;
/// ann.settle_grant(grant, 10);
/// assert_eq!(ann.get_status().remaining, 90);
/// # Ok::<(), atomic_limiter::Denied>(())
/// ```
pub struct KeyHandle<'a, K, Q: ?Sized, P: Policy, C = DefaultClock, S = KeyHasher> {
    pub(super) limiter: &'a KeyedLimiter<K, P, C, S>,
    pub(super) key: &'a Q,
    pub(super) hash: u64,
    pub(super) policy: Option<P>,
}

impl<K, Q: ?Sized, P: Policy, C, S> Clone for KeyHandle<'_, K, Q, P, C, S> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K, Q: ?Sized, P: Policy, C, S> Copy for KeyHandle<'_, K, Q, P, C, S> {}

// The key is left out, since it may be a secret.
impl<K, Q: ?Sized, P: Policy, C, S> fmt::Debug for KeyHandle<'_, K, Q, P, C, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyHandle").field("policy", &self.policy).finish_non_exhaustive()
    }
}

impl<K, Q, P, C, S> KeyHandle<'_, K, Q, P, C, S>
where
    K: Hash + Eq + Clone + Borrow<Q>,
    Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    P: Policy,
    C: Clock,
    S: BuildHasher,
{
    /// Supplies the key's policy for the calls on this handle, as for a customer's plan.
    ///
    /// If it differs from the key's last one, the key's state migrates as under
    /// [`Limiter::set_policy`](crate::Limiter::set_policy). A later request without a policy
    /// returns the key to the default.
    ///
    /// ```
    /// use atomic_limiter::{KeyedLimiter, Rate, TokenBucket};
    ///
    /// let [free, pro] = [10, 1_000].map(|count| TokenBucket::new(Rate::per_day(count)));
    /// let users: KeyedLimiter<String, _> = KeyedLimiter::new(free);
    /// assert!(users.select_key("ann").with_policy(pro).try_acquire_n(500).is_ok());
    /// assert!(users.select_key("bob").try_acquire_n(500).is_err());
    /// ```
    #[must_use]
    #[inline]
    pub fn with_policy(self, policy: P) -> Self {
        Self { policy: Some(policy.bind_timeline(&self.limiter.timeline)), ..self }
    }

    implement_limiter_methods!(self, receiver: [], bounds: [K: Send + Sync, Q: Sync, S: Sync]);

    pub(super) fn read_store<T>(
        &self,
        read: impl Fn(&Store<P>, ReadTime<'_>) -> Result<T, Retired>,
    ) -> T {
        self.with_store(Access::Read, read)
    }

    /// Runs `operation` until it meets a store that has not been evicted.
    fn with_store<T>(
        &self,
        access: Access,
        operation: impl Fn(&Store<P>, ReadTime<'_>) -> Result<T, Retired>,
    ) -> T {
        let last_time = std::cell::Cell::new(0);
        let time = self.record_time(&last_time);
        let mut changed_entry = None;
        let result = self.limiter.table.with_slot(self.hash, self.key, |table, index, word| {
            let Ok(observed) = word.load_state() else {
                let entry = table
                    .get_entry(index)
                    .filter(|entry| self.accepts_entry(entry, false, &time))?;
                let result = operation(&entry.store, &time).ok()?;
                let has_changed = access != Access::Read
                    && entry.measure_bytes(last_time.get()) != entry.counted_bytes.load(Relaxed);
                changed_entry = has_changed.then(|| Arc::clone(entry));
                return Some(result);
            };
            if access != Access::Read || !self.accepts_default(&table.default.policy) {
                return None;
            }
            // Reads run on a copy on the stack, so that they promote nothing.
            let (state_id, sequence) = (self.get_state_id(), table.sequence.load(Relaxed));
            let copy = KeyEntry::new(
                &table.default.policy,
                0,
                0,
                start_from_debts(Debts::default()),
                state_id,
                sequence,
            );
            copy.store.void_grants(sequence);
            copy.store
                .iter_members()
                .for_each(|member| member.restore_word(Some(observed.get_value())));
            operation(&copy.store, &time).ok()
        });
        if let Some(entry) = changed_entry {
            self.lock_shard().update_entry_bytes(&entry, time());
        }
        let result = result.unwrap_or_else(|| {
            let shard = self.lock_shard();
            self.run_locked(
                shard,
                false,
                time(),
                |entry| operation(&entry.store, &time),
                |_| access == Access::Raise,
            )
        });
        self.limiter.sweep_if_due(last_time.get());
        result
    }

    pub(super) fn replace_policy(&self, policy: &P) {
        let (handle, time) = (self.with_policy(*policy), || self.limiter.timeline.read_time());
        let pin_policy = |entry: &KeyEntry<P>| {
            entry.policy_version.store(PINNED_POLICY, Relaxed);
            entry.store.set_policy(&policy.bind_timeline(&self.limiter.timeline), &time)
        };
        handle.run_locked(handle.lock_shard(), true, time(), pin_policy, |()| true);
    }
}

impl<K, Q, P, C, S> Limit for KeyHandle<'_, K, Q, P, C, S>
where
    K: Hash + Eq + Clone + Borrow<Q>,
    Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    P: Policy,
    C: Clock,
    S: BuildHasher,
{
    #[inline(always)]
    fn try_acquire_now(&self, permits: u64, as_of: Option<u64>) -> Result<Grant, Denied> {
        self.try_acquire_observed(permits, as_of, |_, _, _| {})
    }

    fn try_reserve(&self, request: Request) -> Result<Grant, Denied> {
        self.reserve_on_slow_path(request, true)
    }

    fn get_quota(&self) -> QuotaStatus {
        let time = || self.limiter.timeline.read_time();
        let read_slot =
            |table: &ShardTable<K, P>, index, word: &AtomicState| match word.load_state() {
                Ok(observed) => {
                    let algorithm = self.get_inline_algorithm(&table.default.policy)?;
                    Some(algorithm.get_status(observed.get_value(), time()))
                }
                Err(Retired) => {
                    let entry = table
                        .get_entry(index)
                        .filter(|entry| self.accepts_entry(entry, false, &time))?;
                    entry.store.get_status(&time).ok()
                }
            };
        let status = self.limiter.table.with_slot(self.hash, self.key, read_slot);
        status
            .inspect(|status| self.limiter.sweep_if_due(status.now))
            .unwrap_or_else(|| self.read_store(Store::get_status))
    }

    #[inline]
    fn probe_request(&self, permits: u64, max_wait: u64) -> Probe {
        let time = || self.limiter.timeline.read_time();
        let probe_slot = |table: &ShardTable<K, P>, index, word: &AtomicState| match word
            .load_state()
        {
            Ok(observed) => {
                let algorithm = self.get_inline_algorithm(&table.default.policy)?;
                let now = time();
                algorithm.fits_now(observed.get_value(), now, permits).then_some(Probe::ready(now))
            }
            Err(Retired) => {
                let entry = table
                    .get_entry(index)
                    .filter(|entry| self.accepts_entry(entry, true, &time))?;
                entry.store.probe_request(&Request::new(permits, max_wait), time).ok()
            }
        };
        let probe = self.limiter.table.with_slot(self.hash, self.key, probe_slot);
        probe.unwrap_or_else(|| {
            self.read_store(|store, time| {
                store.probe_request(&Request::new(permits, max_wait), time)
            })
        })
    }

    fn adjust_limit(&self, adjustment: Adjustment<'_>) -> bool {
        let access = match adjustment {
            Adjustment::Refund { .. } => Access::Refund,
            Adjustment::Charge { .. } | Adjustment::Pause { .. } => Access::Raise,
            Adjustment::Reset => {
                self.limiter.remove_key(self.hash, self.key);
                return false;
            }
        };
        self.with_store(access, |store, time| store.apply_adjustment(adjustment, time))
    }

    #[inline]
    fn get_state_id(&self) -> u64 {
        self.limiter.table.get_state_id(self.hash)
    }

    fn compute_key_id(&self) -> u64 {
        self.limiter.table.compute_key_id(self.key)
    }
}

implement_rate_limiter! {
    [K, Q, P, C, S] KeyHandle<'_, K, Q, P, C, S>
    where [K: Hash + Eq + Clone + Borrow<Q>, Q: Hash + Eq + ToOwned<Owned = K> + ?Sized, P: Policy, C: Clock, S: BuildHasher,]
    timed [K: Send + Sync, Q: Sync, C: Timer, S: Sync,]
    timeline: self.limiter.timeline;

    #[inline]
    fn has_waiters(&self) -> bool {
        self.limiter.queues.has_waiters(self.hash, self.key)
    }

    fn open_queue(&self) -> QueueRef<'_> {
        self.limiter.queues.open_queue(self.hash, self.key, self.read_time())
    }

    fn get_supplied_policy(&self) -> SuppliedPolicy {
        self.policy.map(|policy| Arc::new(policy) as _)
    }

    fn run_under_policy(&self, policy: &SuppliedPolicy, operation: &mut dyn FnMut(&dyn QueueStore)) {
        let policy = policy.as_deref().and_then(|policy| policy.downcast_ref()).copied();
        operation(&Self { policy, ..*self });
    }
}
