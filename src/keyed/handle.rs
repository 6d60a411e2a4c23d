//! One key of a keyed limiter, seen as a limit of its own.

use std::borrow::Borrow;
use std::fmt;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use super::lookup::Access;
use super::plans::{DEFAULT_PLAN, PINNED_PLAN, get_stamp_plan};
use super::state::KeyState;
use super::{KeyHasher, KeyedLimiter};
use crate::algorithm::{QuotaStatus, Request};
use crate::clock::{Clock, DefaultClock, Timer};
use crate::limiter::erased::implement_rate_limiter;
use crate::limiter::implement_limiter_methods;
use crate::limiter::limit::Limit;
use crate::outcome::{Denied, Grant};
use crate::policy::Policy;
use crate::state::{Retired, UpdateError};
use crate::store::{Adjustment, LockMode, Probe, ReadTime, Store};

/// One key of a [`KeyedLimiter`], with every method of a [`Limiter`](crate::Limiter). It is cheap
/// to make and to copy, and holds no lock.
///
/// Its `set_policy` gives the key a policy that stays until the key is
/// [reset](KeyedLimiter::reset), even in a full table. It overrides `with_policy`.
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
        self.read_state(Access::Read, |state, time| {
            state.read_store(self.get_state_id(), |store| read(store, time))
        })
    }

    /// `read` changes nothing, but `access` may change the key's policy first.
    #[inline(always)]
    fn read_state<T>(
        &self,
        access: Access,
        read: impl Fn(KeyState<P>, ReadTime<'_>) -> Result<T, Retired>,
    ) -> T {
        let last_time = std::cell::Cell::new(0);
        let time = self.record_time(&last_time);
        let result = self
            .with_key_state(access, true, &time, |state: KeyState<P>, _| Ok(read(state, &time)?));
        self.limiter.sweep_if_due(last_time.get());
        result.expect("a read waits for its lock")
    }

    fn read_quota(&self, access: Access) -> QuotaStatus {
        self.read_state(access, |state, time| match state {
            KeyState::Inline(key) => Ok(key.algorithm.get_status(key.observed.get_value(), time())),
            KeyState::Entry(entry) => entry.store.get_status(time),
        })
    }

    pub(super) fn replace_policy(&self, policy: &P) {
        let (handle, time) = (self.with_policy(*policy), || self.limiter.timeline.read_time());
        let pin_policy = |state: KeyState<P>, _| {
            let KeyState::Entry(entry) = state else { return Err(UpdateError::NeedsLedger) };
            entry.set_plan(PINNED_PLAN, self.get_state_id());
            Ok(entry.store.set_policy(&policy.bind_timeline(&self.limiter.timeline), &time)?)
        };
        let access = Access::Adjustment { plan: PINNED_PLAN, lock_mode: LockMode::Wait };
        handle.run_locked(&mut handle.lock_shard(), access, &time, pin_policy);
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
        self.try_acquire_observed(None, permits, as_of, |_, _, _| {})
    }

    fn try_reserve(&self, request: Request) -> Result<Grant, Denied> {
        self.reserve_on_slow_path(request, true)
    }

    fn get_quota(&self) -> QuotaStatus {
        self.read_quota(Access::Read)
    }

    fn get_request_quota(&self) -> QuotaStatus {
        self.read_quota(Access::Request { permits: 1 })
    }

    #[inline]
    fn probe_request(&self, permits: u64, max_wait: u64) -> Probe {
        self.read_state(Access::Request { permits }, |state, time| {
            self.probe_state(state, &Request::new(permits, max_wait), time)
        })
    }

    fn adjust_limit(&self, adjustment: Adjustment<'_>) -> bool {
        let (grant, lock_mode) = match adjustment {
            Adjustment::Refund { grant, lock_mode, .. } => (Some(grant), lock_mode),
            Adjustment::Charge { grant, .. } => (grant, LockMode::Wait),
            Adjustment::Follow { response } => (response.map(|(grant, _)| grant), LockMode::Wait),
            Adjustment::Pause { .. } => (None, LockMode::Wait),
            Adjustment::Reset => {
                self.limiter.remove_key(self.hash, self.key);
                return false;
            }
        };
        let plan =
            grant.map_or(DEFAULT_PLAN, |grant| get_stamp_plan(self.get_state_id(), grant.stamp));
        let last_time = std::cell::Cell::new(0);
        let time = self.record_time(&last_time);
        let adjust = |state: KeyState<P>, _| {
            let KeyState::Entry(entry) = state else { return Err(UpdateError::NeedsLedger) };
            Ok(match adjustment {
                // One member is charged whole or not at all, and a charge to a copy may be repeated.
                Adjustment::Charge { grant, uncharged } if P::COUNT == 1 => {
                    entry.store.apply_adjustment(
                        Adjustment::Charge { grant, uncharged: &uncharged.clone() },
                        &time,
                    )?
                }
                _ => entry.store.apply_adjustment(adjustment, &time)?,
            })
        };
        let is_restored =
            self.with_key_state(Access::Adjustment { plan, lock_mode }, true, &time, adjust);
        self.limiter.sweep_if_due(last_time.get());
        is_restored.unwrap_or(false)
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
