//! One limit per key, in bounded memory.

mod controls;
mod decision;
mod entry;
mod eviction;
mod guard;
mod handle;
mod hasher;
mod ledgers;
mod lookup;
mod memory;
mod overflow;
mod owned;
mod plans;
mod rebuild;
mod shard;
#[cfg(feature = "serde")]
pub mod snapshot;
mod state;
mod table;

use std::borrow::Borrow;
use std::cell::{Cell, OnceCell};
use std::fmt;
use std::hash::{BuildHasher, Hash};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

#[cfg(feature = "http")]
pub use decision::KeySlot;
use entry::KeyEntry;
pub use handle::KeyHandle;
pub use hasher::KeyHasher;
pub use owned::OwnedKeyHandle;
use shard::{DefaultPolicy, ShardTable};
use table::{Budget, KeyTable};

use crate::clock::{Clock, DefaultClock, Timeline, Timer};
use crate::error::ConfigError;
use crate::outcome::{Denied, Grant, Status};
use crate::policy::Policy;
use crate::sync::lock_mutex;
use crate::wait::keyed::KeyQueues;
use crate::wait::queue::{Suspension, run_reset_with_waiters};

const DEFAULT_MAX_BYTES: usize = 256 << 20;

/// Below this, the table's own records would not fit.
const MIN_MAX_BYTES: usize = 32 << 10;

/// A separate limit for each key, in bounded memory.
///
/// It has [`Limiter`](crate::Limiter)'s decisions with a borrowed key first, and
/// [`select_key`](Self::select_key) gives all of that type's methods. An unknown key counts as long
/// idle. Keys that have fully recovered are evicted as traffic goes on. A decision on a known key
/// is lock-free; creating a key takes a lock.
///
/// ```
/// use atomic_limiter::{KeyedLimiter, Rate, TokenBucket};
///
/// let users: KeyedLimiter<String, _> = KeyedLimiter::new(TokenBucket::new(Rate::per_minute(1)));
/// assert!(users.try_acquire("ann").is_ok());
/// assert!(users.try_acquire("ann").is_err());
/// assert!(users.try_acquire("bob").is_ok());
/// users.reset("ann");
/// assert_eq!((users.available("ann"), users.try_acquire_up_to("ann", 5)), (1, 1));
/// assert_eq!(users.get_policy().get_rate(), Rate::per_minute(1));
/// ```
///
/// With a clock and a hasher of your choice, and the table's counts:
///
/// ```
/// use atomic_limiter::{KeyedLimiter, ManualClock, Rate, TokenBucket};
///
/// let policy = TokenBucket::new(Rate::per_minute(1));
/// assert!(KeyedLimiter::<u32, _, _>::with_clock(policy, ManualClock::new()).is_empty());
///
/// let hasher = std::hash::RandomState::new();
/// let users = KeyedLimiter::with_clock_and_hasher(policy, ManualClock::new(), hasher).with_max_keys(1);
/// assert!(users.try_acquire(&1).is_ok() && users.try_acquire(&2).is_ok());
/// assert_eq!((users.len(), users.max_keys(), users.overflow_count()), (1, 1, 1));
/// ```
pub struct KeyedLimiter<K, P: Policy, C = DefaultClock, S = KeyHasher> {
    table: KeyTable<K, P, S>,
    timeline: Timeline<C>,
    queues: Box<KeyQueues<K>>,
    /// What the user has set.
    max_keys: Option<usize>,
    max_bytes: Option<usize>,
    #[cfg(feature = "serde")]
    last_restored: crate::sync::UnorderedU64,
}

// A panic in a user's key or clock leaves the table consistent.
impl<K, P: Policy, C: std::panic::RefUnwindSafe, S> std::panic::RefUnwindSafe
    for KeyedLimiter<K, P, C, S>
{
}

impl<K: Hash + Eq + Clone, P: Policy> KeyedLimiter<K, P> {
    /// A limiter on the [`DefaultClock`].
    pub fn new(policy: P) -> Self {
        Self::with_clock(policy, DefaultClock)
    }
}

impl<K: Hash + Eq + Clone, P: Policy, C: Clock> KeyedLimiter<K, P, C> {
    /// A limiter on the given clock. [`KeyedLimiter`] has an example.
    pub fn with_clock(policy: P, clock: C) -> Self {
        Self::with_clock_and_hasher(policy, clock, KeyHasher::default())
    }
}

impl<K: Hash + Eq + Clone, P: Policy, C: Clock, S: BuildHasher> KeyedLimiter<K, P, C, S> {
    /// A limiter on the given clock, with a hasher of your choice. [`KeyedLimiter`] has an example.
    pub fn with_clock_and_hasher(policy: P, clock: C, hasher: S) -> Self {
        let (timeline, _) = Timeline::start_now(clock);
        let policy = policy.bind_timeline(&timeline);
        Self {
            table: KeyTable::new(policy, hasher, Self::compute_budget(&policy, None, None)),
            timeline,
            queues: Box::new(KeyQueues::new()),
            max_keys: None,
            max_bytes: None,
            #[cfg(feature = "serde")]
            last_restored: crate::sync::UnorderedU64::new(0),
        }
    }

    fn compute_budget(policy: &P, max_keys: Option<usize>, max_bytes: Option<usize>) -> Budget {
        let max_bytes =
            max_bytes.unwrap_or(if max_keys.is_some() { usize::MAX } else { DEFAULT_MAX_BYTES });
        let is_inline = policy.as_inline().is_some();
        // A table is two thirds full on average.
        let cell_bytes = if is_inline { 0 } else { ShardTable::<K, P>::ENTRY_CELL_BYTES };
        let slot_bytes = (memory::Slots::<K>::BYTES_PER_SLOT + cell_bytes) * 3 / 2;
        let entry_bytes = if is_inline { 0 } else { size_of::<KeyEntry<P>>() + 48 };
        let key_bytes = if std::mem::needs_drop::<K>() { 32 } else { 0 };
        let fitting_keys = max_bytes / (slot_bytes + entry_bytes + key_bytes);
        // The rest is for the overflow cells, the shards' locks, and a table that is being rebuilt.
        let rebuild_bytes = (max_bytes / 50).max((max_bytes / 8).min(64 << 10));
        Budget {
            max_keys: max_keys.unwrap_or(usize::MAX).min(fitting_keys),
            max_bytes: (max_bytes - rebuild_bytes - max_bytes / eviction::OVERFLOW_SHARE_DIVISOR)
                as u64,
        }
    }

    /// Sets the most memory that the table takes, with its keys' own. The default is 256 MiB.
    ///
    /// A full table evicts its least indebted keys and keeps their debt by hash. A key may then be
    /// refused early, and never exceeds its own limit.
    ///
    /// ```
    /// use atomic_limiter::{KeyedLimiter, Rate, TokenBucket};
    ///
    /// let clients = KeyedLimiter::new(TokenBucket::new(Rate::per_minute(60))).with_max_bytes(64 << 20);
    /// assert!(clients.try_acquire(&17).is_ok());
    /// ```
    ///
    /// # Panics
    /// Where [`try_with_max_bytes`](Self::try_with_max_bytes) returns an error.
    #[must_use]
    #[track_caller]
    pub fn with_max_bytes(self, max_bytes: usize) -> Self {
        self.try_with_max_bytes(max_bytes).unwrap_or_else(|error| panic!("{error}"))
    }

    /// As [`with_max_bytes`](Self::with_max_bytes).
    ///
    /// # Errors
    /// If `max_bytes` is under 32 KiB.
    pub fn try_with_max_bytes(mut self, max_bytes: usize) -> Result<Self, ConfigError> {
        if max_bytes < MIN_MAX_BYTES {
            return Err(ConfigError::new(
                format_args!("max_bytes of {max_bytes}"),
                "it must be at least 32,768",
            ));
        }
        self.max_bytes = Some(max_bytes);
        self.table.configure_budget(Self::compute_budget(
            &self.get_policy(),
            self.max_keys,
            self.max_bytes,
        ));
        Ok(self)
    }

    /// Sets the most keys that get an entry. It replaces the default budget in bytes, but not one
    /// from [`with_max_bytes`](Self::with_max_bytes).
    ///
    /// # Panics
    /// Where [`try_with_max_keys`](Self::try_with_max_keys) returns an error.
    #[must_use]
    #[track_caller]
    pub fn with_max_keys(self, max_keys: usize) -> Self {
        self.try_with_max_keys(max_keys).unwrap_or_else(|error| panic!("{error}"))
    }

    /// As [`with_max_keys`](Self::with_max_keys).
    ///
    /// # Errors
    /// If `max_keys` is 0.
    pub fn try_with_max_keys(mut self, max_keys: usize) -> Result<Self, ConfigError> {
        if max_keys == 0 {
            return Err(ConfigError::new("max_keys of 0", "it must be at least 1"));
        }
        self.max_keys = Some(max_keys);
        self.table.configure_budget(Self::compute_budget(
            &self.get_policy(),
            self.max_keys,
            self.max_bytes,
        ));
        Ok(self)
    }

    /// The most keys that get an entry. Long keys and busy windows reach the budget sooner.
    /// [`KeyedLimiter`] has an example.
    pub fn max_keys(&self) -> usize {
        self.table.get_budget().max_keys
    }

    /// The keys that have an entry, including recovered ones that have not been evicted yet.
    /// [`KeyedLimiter`] has an example.
    pub fn len(&self) -> usize {
        // A key that is being inserted is counted before room is made for it.
        (self.table.usage.key_count.load(Relaxed) as usize).min(self.max_keys())
    }

    /// Whether no key has an entry. [`KeyedLimiter`] has an example.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// How many times a full table has kept a key's debt by hash, in place of an entry.
    /// [`KeyedLimiter`] has an example.
    pub fn overflow_count(&self) -> u64 {
        self.table.usage.overflow_count.load(Relaxed)
    }

    /// One key as a limit of its own. [`KeyHandle`] has an example.
    #[inline(always)]
    pub fn select_key<'a, Q>(&'a self, key: &'a Q) -> KeyHandle<'a, K, Q, P, C, S>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        KeyHandle { limiter: self, key, hash: self.table.compute_hash(key), policy: None }
    }

    /// As [`select_key`](Self::select_key), for a handle that borrows nothing.
    pub fn select_owned_key(self: &Arc<Self>, key: K) -> OwnedKeyHandle<K, P, C, S> {
        let hash = self.table.compute_hash(&key);
        OwnedKeyHandle { limiter: Arc::clone(self), key, hash, policy: None }
    }

    /// The default policy. [`KeyedLimiter`] has an example.
    pub fn get_policy(&self) -> P {
        lock_mutex(&self.table.default).policy
    }

    /// Changes the default policy, one shard at a time, while decisions go on. Each key keeps its
    /// state, as under [`Limiter::set_policy`](crate::Limiter::set_policy).
    ///
    /// ```
    /// use atomic_limiter::{KeyedLimiter, Rate, SlidingWindow};
    ///
    /// let users = KeyedLimiter::new(SlidingWindow::new(Rate::per_hour(10)));
    /// users.try_acquire_n(&1, 7)?;
    /// users.set_policy(SlidingWindow::new(Rate::per_hour(20)));
    /// assert_eq!((users.available(&1), users.available(&2)), (13, 20));
    /// # Ok::<(), atomic_limiter::Denied>(())
    /// ```
    pub fn set_policy(&self, policy: P) {
        let policy = policy.bind_timeline(&self.timeline);
        // A shard cannot stop halfway, so a panic in the user's clock is resumed at the end.
        let (last_time, panic) = (Cell::new(self.timeline.read_time()), OnceCell::new());
        let time = || {
            match catch_unwind(AssertUnwindSafe(|| self.timeline.read_time())) {
                Ok(now) => last_time.set(now),
                Err(payload) => _ = panic.set(payload),
            }
            last_time.get()
        };
        let waiting_keys = self.queues.collect_keys();
        let handles: Vec<_> = waiting_keys.iter().map(|key| self.select_key::<K>(key)).collect();
        let _suspensions: Vec<_> =
            handles.iter().map(|handle| Suspension::new(handle, usize::MAX)).collect();
        let default = {
            let mut default = lock_mutex(&self.table.default);
            if default.policy.as_inline().is_some() != policy.as_inline().is_some() {
                self.table.set_budget(Self::compute_budget(&policy, self.max_keys, self.max_bytes));
            }
            if default.policy != policy {
                *default = DefaultPolicy::new(policy, default.version + 1);
            }
            Arc::clone(&default)
        };
        for mut shard in self.table.iter_shards() {
            shard.change_default(&default, &time);
        }
        self.table.overflow.change_policy(default.debt_policy.clone(), time());
        if let Some(payload) = panic.into_inner() {
            resume_unwind(payload);
        }
    }

    /// Each key that has not fully recovered, with its status, in no particular order. Those with
    /// nothing `remaining` are being refused. It copies the keys of one shard at a time.
    ///
    /// ```
    /// use atomic_limiter::{KeyedLimiter, Rate, TokenBucket};
    ///
    /// let users: KeyedLimiter<String, _> = KeyedLimiter::new(TokenBucket::new(Rate::per_hour(5)));
    /// users.try_acquire_n("ann", 5)?;
    /// for (user, status) in users.iter_limited_keys().filter(|(_, status)| status.remaining == 0) {
    ///     println!("{user} recovers in {:?}", status.reset_after);
    /// }
    /// # Ok::<(), atomic_limiter::Denied>(())
    /// ```
    pub fn iter_limited_keys(&self) -> impl Iterator<Item = (K, Status)> {
        let keys = self.table.iter_shards().flat_map(|shard| {
            shard
                .table
                .iter()
                .flat_map(|table| table.slots.iter_keys())
                .map(|(_, key, _)| key.clone())
                .collect::<Vec<_>>()
        });
        let statuses = keys.map(|key| (self.select_key::<K>(&key).get_status(), key));
        statuses
            .filter(|(status, _)| !status.reset_after.is_zero())
            .map(|(status, key)| (key, status))
    }

    /// Takes one permit for `key`. [`KeyedLimiter`] has an example.
    ///
    /// # Errors
    /// If there is none.
    #[inline(always)]
    pub fn try_acquire<Q>(&self, key: &Q) -> Result<Grant, Denied>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.select_key(key).try_acquire()
    }

    /// Takes `n` permits for `key`, or none.
    ///
    /// # Errors
    /// As [`Limiter::try_acquire_n`](crate::Limiter::try_acquire_n).
    #[inline]
    pub fn try_acquire_n<Q>(&self, key: &Q, n: u64) -> Result<Grant, Denied>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.select_key(key).try_acquire_n(n)
    }

    /// Takes as many permits as `key` has, up to `n`, and returns how many.
    /// [`KeyedLimiter`] has an example.
    #[must_use = "fewer permits than asked for may have been granted"]
    pub fn try_acquire_up_to<Q>(&self, key: &Q, n: u64) -> u64
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.select_key(key).try_acquire_up_to(n)
    }

    /// How many single requests would pass for `key` now. Takes nothing and creates no entry.
    /// [`KeyedLimiter`] has an example.
    pub fn available<Q>(&self, key: &Q) -> u64
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.select_key(key).available()
    }

    /// Reserves `n` permits for `key` that fall due within `max_wait`.
    ///
    /// # Errors
    /// As [`Limiter::reserve`](crate::Limiter::reserve).
    pub fn reserve<Q>(&self, key: &Q, n: u64, max_wait: Duration) -> Result<Grant, Denied>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.select_key(key).reserve(n, max_wait)
    }

    /// Blocks the thread until it gets `n` permits for `key`.
    ///
    /// # Errors
    /// As [`Limiter::acquire_blocking`](crate::Limiter::acquire_blocking).
    pub fn acquire_blocking<Q>(&self, key: &Q, n: u64) -> Result<Grant, Denied>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.acquire_blocking_timeout(key, n, Duration::MAX)
    }

    /// As [`acquire_blocking`](Self::acquire_blocking), within `timeout`.
    ///
    /// # Errors
    /// Also at once, if the wait would be longer than `timeout`.
    pub fn acquire_blocking_timeout<Q>(
        &self,
        key: &Q,
        n: u64,
        timeout: Duration,
    ) -> Result<Grant, Denied>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.select_key(key).acquire_blocking_timeout(n, timeout)
    }

    /// Returns permits, as [`Limiter::refund`](crate::Limiter::refund) does. A grant for
    /// another key, or from before a reset, changes nothing.
    pub fn refund<Q>(&self, key: &Q, grant: Grant)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.select_key(key).refund(grant);
    }

    /// Forgets `key`, which then counts as long idle. Debt that a full table has kept by hash stays.
    /// [`KeyedLimiter`] has an example.
    pub fn reset<Q>(&self, key: &Q)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let hash = self.table.compute_hash(key);
        match self.queues.find_key(hash, key) {
            Some(waiting_key) => {
                run_reset_with_waiters(&self.select_key::<K>(&waiting_key), || {
                    self.remove_key(hash, key)
                })
            }
            None => self.remove_key(hash, key),
        }
    }

    fn remove_key<Q: Hash + Eq + ?Sized>(&self, hash: u64, key: &Q)
    where
        K: Borrow<Q>,
    {
        let key_id = self.table.compute_key_id(key);
        let mut shard = self.table.lock_shard(self.table.get_shard_index(hash));
        if let Some((table, index)) = shard.find_slot(hash, key) {
            shard.remove_slot(&table, index, self.timeline.read_time());
        }
        shard.change_records(|shard| shard.record_reset(key_id));
    }

    #[inline]
    fn sweep_if_due(&self, now: u64) {
        if now >= self.table.next_sweep_at.load(Relaxed) {
            self.table
                .sweep_shards(now)
                .into_iter()
                .for_each(|steps| self.queues.prune_stripes(steps, now));
        }
    }
}

impl<K, P, C, S> KeyedLimiter<K, P, C, S>
where
    K: Hash + Eq + Clone + Send + Sync,
    P: Policy,
    C: Clock,
    S: BuildHasher + Sync,
{
    /// Waits for `n` permits for `key`. Waiters on one key do not delay another key.
    ///
    /// # Errors
    /// As [`Limiter::acquire`](crate::Limiter::acquire).
    pub async fn acquire<Q>(&self, key: &Q, n: u64) -> Result<Grant, Denied>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + Sync + ?Sized,
        C: Timer,
    {
        self.acquire_timeout(key, n, Duration::MAX).await
    }

    /// As [`acquire`](Self::acquire), within `timeout`.
    ///
    /// # Errors
    /// As [`Limiter::acquire_timeout`](crate::Limiter::acquire_timeout).
    pub async fn acquire_timeout<Q>(
        &self,
        key: &Q,
        n: u64,
        timeout: Duration,
    ) -> Result<Grant, Denied>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + Sync + ?Sized,
        C: Timer,
    {
        self.select_key(key).acquire_timeout(n, timeout).await
    }
}

impl<K: Hash + Eq + Clone, P: Policy, C, S: BuildHasher> fmt::Debug for KeyedLimiter<K, P, C, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyedLimiter")
            .field("policy", &lock_mutex(&self.table.default).policy)
            .field("len", &self.table.usage.key_count.load(Relaxed))
            .field("max_keys", &self.table.get_budget().max_keys)
            .finish_non_exhaustive()
    }
}
