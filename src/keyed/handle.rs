//! One key of a keyed limiter, seen as a limit of its own.

use std::borrow::Borrow;
use std::fmt;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::entry::{Debts, KeyEntry, PINNED_POLICY};
use super::shard::ShardTable;
use super::{KeyHasher, KeyedLimiter};
use crate::algorithm::{Algorithm, QuotaStatus, Request};
use crate::clock::{Clock, DefaultClock, Timeline, Timer};
use crate::limiter::access::{Access, StoreAccess, StoreOf};
use crate::limiter::backend::implement_rate_limiter;
use crate::limiter::implement_limiter_methods;
use crate::outcome::{Denied, Grant};
use crate::policy::Policy;
use crate::state::AtomicState;
use crate::store::{ReadTime, Stored};
use crate::wait::{QueueRef, SuppliedPolicy};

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
        Self { policy: Some(policy), ..self }
    }

    implement_limiter_methods!(self, receiver: [], bounds: [K: Send + Sync, Q: Sync, S: Sync]);
}

impl<K, Q, P, C, S> StoreAccess for KeyHandle<'_, K, Q, P, C, S>
where
    K: Hash + Eq + Clone + Borrow<Q>,
    Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    P: Policy,
    C: Clock,
    S: BuildHasher,
{
    type Policy = P;
    type Clock = C;

    #[inline(always)]
    fn get_timeline(&self) -> &Timeline<C> {
        &self.limiter.timeline
    }

    #[inline(always)]
    fn try_acquire_permits(&self, permits: u64) -> Result<Grant, Denied> {
        self.try_acquire_observed(
            permits,
            #[inline(always)]
            || self.limiter.timeline.read_time(),
            |_, _, _| {},
        )
    }

    fn get_quota(&self) -> QuotaStatus {
        let read_inline = |table: &ShardTable<K, P>, _, word: &AtomicState| {
            let default =
                Some(&table.default.policy).filter(|policy| self.accepts_default(policy))?;
            let (gcra, word) = (default.as_gcra()?, word.load_state().ok()?.get_value());
            Some(gcra.compute_status(word, self.limiter.timeline.read_time()))
        };
        match P::IS_INLINE
            .then(|| self.limiter.table.with_slot(self.hash, self.key, read_inline))
            .flatten()
        {
            Some(status) => {
                self.limiter.sweep_if_due(status.now);
                status
            }
            None => self.with_store(Access::Read, |store, time| store.get_status(time)),
        }
    }

    #[inline]
    fn probe_permits(&self, permits: u64) -> Option<u64> {
        let keys = &self.limiter.table;
        let table = keys.tables.load_cell(keys.get_shard_index(self.hash))?;
        let (index, word) =
            table.slots.find_key(self.hash, |stored| stored.borrow() == self.key)?;
        let time = || self.limiter.timeline.read_time();
        let (now, default) = (time(), &table.default.policy);
        let fits = match default.as_gcra().zip(word.load_state().ok()) {
            Some((gcra, observed)) => {
                self.accepts_default(default)
                    && gcra.fits_now(&(), observed.get_value(), now, permits)
            }
            None => table.get_entry(index).is_some_and(|entry| {
                entry.store.fits_now(permits, now) && self.accepts_entry(entry, true, &time)
            }),
        };
        fits.then_some(now)
    }

    #[inline]
    fn try_acquire_at(&self, permits: u64, now: u64) -> Result<Grant, Denied> {
        self.try_acquire_observed(permits, || now, |_, _, _| {})
    }

    fn reserve_permits(&self, request: Request) -> Result<Grant, Denied> {
        self.reserve_slowly(request, None, true)
    }

    fn with_store<T>(
        &self,
        access: Access,
        operation: impl Fn(&StoreOf<P>, ReadTime<'_>) -> Stored<T>,
    ) -> T {
        let last_time = std::cell::Cell::new(0);
        let time = || {
            last_time.set(self.limiter.timeline.read_time());
            last_time.get()
        };
        let mut changed_entry = None;
        let result = self.limiter.table.with_slot(self.hash, self.key, |table, index, word| {
            let Ok(observed) = word.load_state() else {
                let entry = table
                    .get_entry(index)
                    .filter(|entry| self.accepts_entry(entry, false, &time))?;
                let result = operation(&entry.store, &time).ok()?;
                let has_changed = access != Access::Read
                    && entry.measure_bytes(&time) != entry.counted_bytes.load(Relaxed);
                changed_entry = has_changed.then(|| Arc::clone(entry));
                return Some(result);
            };
            if access != Access::Read || !self.accepts_default(&table.default.policy) {
                return None;
            }
            // Reads run on a copy on the stack, so that they promote nothing.
            let copy = KeyEntry::new(&table.default.policy, 0, 0, &Debts::default(), 0, 0);
            copy.iter_members().for_each(|member| member.import_word(observed.get_value()));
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
                |_| access == Access::Adjust,
            )
        });
        self.limiter.sweep_if_due(last_time.get());
        result
    }

    fn replace_policy(&self, policy: &P) {
        let (handle, time) = (self.with_policy(*policy), || self.limiter.timeline.read_time());
        let pin_policy = |entry: &KeyEntry<P>| {
            entry.policy_version.store(PINNED_POLICY, Relaxed);
            entry.store.set_policy(policy, &time)
        };
        handle.run_locked(handle.lock_shard(), true, time(), pin_policy, |()| true);
    }

    #[inline]
    fn is_queue_active(&self) -> bool {
        self.limiter.queues.has_waiters(self.hash, self.key)
    }

    fn share_policy(&self) -> SuppliedPolicy {
        self.policy.map(|policy| Arc::new(policy) as _)
    }

    fn with_supplied_policy(&self, policy: Option<&P>, operation: impl FnOnce(&Self)) {
        operation(&Self { policy: policy.copied(), ..*self });
    }

    fn get_queue(&self) -> QueueRef<'_> {
        self.limiter.queues.open_queue(self.hash, self.key, self.limiter.timeline.read_time())
    }

    fn compute_identity(&self, is_thorough: bool) -> u64 {
        // The user's hasher may give two keys one hash.
        let hash =
            if is_thorough { self.limiter.table.compute_key_id(self.key) } else { self.hash };
        self.limiter.table.get_state_id(hash)
    }
}

implement_rate_limiter!(
    [K, Q, P, C, S] KeyHandle<'_, K, Q, P, C, S>,
    where [K: Hash + Eq + Clone + Borrow<Q>, Q: Hash + Eq + ToOwned<Owned = K> + ?Sized, P: Policy, C: Clock, S: BuildHasher,],
    bounds: [K: Send + Sync, Q: Sync, C: Timer, S: Sync]
);
