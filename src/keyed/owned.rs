//! A key's handle that borrows nothing.

use std::fmt;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use super::{KeyHandle, KeyHasher, KeyedLimiter};
use crate::algorithm::{QuotaStatus, Request};
use crate::clock::{Clock, DefaultClock, Timer};
use crate::limiter::erased::implement_rate_limiter;
use crate::limiter::implement_limiter_methods;
use crate::limiter::limit::Limit;
use crate::outcome::{Denied, Grant};
use crate::policy::Policy;
use crate::state::Retired;
use crate::store::{Adjustment, Probe, ReadTime, Store};

/// A [`KeyHandle`] that owns its key and shares its limiter, for a task, a layer or an
/// [`AnyLimiter`](crate::AnyLimiter). It does not keep the key in the table.
///
/// ```
/// use atomic_limiter::{KeyedLimiter, Rate, TokenBucket};
/// use std::sync::Arc;
///
/// let users = Arc::new(KeyedLimiter::new(TokenBucket::new(Rate::per_hour(100))));
/// let ann = users.select_owned_key("ann".to_owned());
/// std::thread::spawn(move || ann.try_acquire_n(30)).join().unwrap()?;
/// assert_eq!(users.available("ann"), 70);
/// # Ok::<(), atomic_limiter::Denied>(())
/// ```
pub struct OwnedKeyHandle<K, P: Policy, C = DefaultClock, S = KeyHasher> {
    pub(super) limiter: Arc<KeyedLimiter<K, P, C, S>>,
    pub(super) key: K,
    pub(super) hash: u64,
    pub(super) policy: Option<P>,
}

impl<K: Clone, P: Policy, C, S> Clone for OwnedKeyHandle<K, P, C, S> {
    fn clone(&self) -> Self {
        Self { limiter: Arc::clone(&self.limiter), key: self.key.clone(), ..*self }
    }
}

// The key is left out, since it may be a secret.
impl<K, P: Policy, C, S> fmt::Debug for OwnedKeyHandle<K, P, C, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OwnedKeyHandle").field("policy", &self.policy).finish_non_exhaustive()
    }
}

impl<K: Hash + Eq + Clone, P: Policy, C: Clock, S: BuildHasher> OwnedKeyHandle<K, P, C, S> {
    /// As [`KeyHandle::with_policy`].
    #[must_use]
    pub fn with_policy(self, policy: P) -> Self {
        Self { policy: Some(policy.bind_timeline(&self.limiter.timeline)), ..self }
    }

    implement_limiter_methods!(self, receiver: [&], bounds: [K: Send + Sync, C: Send, S: Send + Sync]);

    #[inline(always)]
    fn to_handle(&self) -> KeyHandle<'_, K, K, P, C, S> {
        KeyHandle { limiter: &self.limiter, key: &self.key, hash: self.hash, policy: self.policy }
    }

    fn read_store<T>(&self, read: impl Fn(&Store<P>, ReadTime<'_>) -> Result<T, Retired>) -> T {
        self.to_handle().read_store(read)
    }

    fn replace_policy(&self, policy: &P) {
        self.to_handle().replace_policy(policy);
    }
}

/// Implements trait methods by those of the borrowed handle.
macro_rules! forward_to_handle {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        #[inline]
        fn $name(&self, $($argument: $type),*) -> $output {
            self.to_handle().$name($($argument),*)
        }
    )*};
}

impl<K: Hash + Eq + Clone, P: Policy, C: Clock, S: BuildHasher> Limit
    for OwnedKeyHandle<K, P, C, S>
{
    forward_to_handle! {
        fn try_acquire_now(permits: u64, as_of: Option<u64>) -> Result<Grant, Denied>;
        fn try_reserve(request: Request) -> Result<Grant, Denied>;
        fn probe_request(permits: u64, max_wait: u64) -> Probe;
        fn adjust_limit(adjustment: Adjustment<'_>) -> bool;
        fn get_quota() -> QuotaStatus;
        fn get_request_quota() -> QuotaStatus;
        fn get_state_id() -> u64;
        fn compute_key_id() -> u64;
    }
}

implement_rate_limiter! {
    [K, P, C, S] OwnedKeyHandle<K, P, C, S>
    where [K: Hash + Eq + Clone, P: Policy, C: Clock, S: BuildHasher,]
    timed [K: Send + Sync, C: Timer + Send, S: Send + Sync,]
    timeline: self.limiter.timeline;

    forward_to_handle! {
        fn has_waiters() -> bool;
        fn get_supplied_policy() -> SuppliedPolicy;
        fn run_under_policy(policy: &SuppliedPolicy, operation: &mut dyn FnMut(&dyn QueueStore)) -> ();
    }

    fn open_queue(&self) -> QueueRef<'_> {
        self.limiter.queues.open_queue(self.hash, &self.key, self.read_time())
    }
}
