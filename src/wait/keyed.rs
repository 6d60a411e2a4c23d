//! A wait queue for each key that has waiters, and none for the rest.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::QueueRef;
use super::queue::WaitQueue;
use crate::sync::{AtomicU64, Mutex, lock_mutex, try_lock_mutex};

const STRIPE_COUNT: usize = if cfg!(atomic_limiter_loom) { 2 } else { 32 };

pub struct KeyQueues<K>([Stripe<K>; STRIPE_COUNT]);

struct Stripe<K> {
    /// The map's length, so that callers skip the lock while nobody waits. Only a hint.
    queue_count: AtomicU64,
    queues: Mutex<QueueMap<K>>,
}

struct QueueMap<K> {
    by_key: HashMap<K, Arc<WaitQueue>>,
    /// Idle queues are removed when the map reaches this length.
    prune_at_length: usize,
}

impl<K: Hash + Eq> Stripe<K> {
    fn prune_queues(&self, queues: &mut QueueMap<K>, now: u64) {
        // New references are only made under the lock, so an unshared queue stays so.
        queues.by_key.retain(|_, queue| Arc::strong_count(queue) > 1 || !queue.is_idle(now));
        let length = queues.by_key.len();
        queues.by_key.shrink_to(2 * length);
        queues.prune_at_length = 2 * length + 2;
        self.queue_count.store(length as u64, Relaxed);
    }
}

impl<K: Hash + Eq + Clone> KeyQueues<K> {
    pub fn new() -> Self {
        Self(std::array::from_fn(|_| Stripe {
            queue_count: AtomicU64::new(0),
            queues: Mutex::new(QueueMap { by_key: HashMap::new(), prune_at_length: 2 }),
        }))
    }

    #[inline]
    pub fn has_waiters<Q: Hash + Eq + ?Sized>(&self, hash: u64, key: &Q) -> bool
    where
        K: Borrow<Q>,
    {
        let stripe = &self.0[(hash >> 32) as usize % STRIPE_COUNT];
        stripe.queue_count.load(Relaxed) != 0
            && lock_mutex(&stripe.queues).by_key.get(key).is_some_and(|queue| queue.is_active())
    }

    pub fn open_queue<Q>(&self, hash: u64, key: &Q, now: u64) -> QueueRef<'static>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        let stripe = &self.0[(hash >> 32) as usize % STRIPE_COUNT];
        let mut queues = lock_mutex(&stripe.queues);
        if let Some(queue) = queues.by_key.get(key) {
            return QueueRef::Shared(Arc::clone(queue));
        }
        if queues.by_key.len() >= queues.prune_at_length {
            stripe.prune_queues(&mut queues, now);
        }
        let queue = Arc::new(WaitQueue::new());
        queues.by_key.insert(key.to_owned(), Arc::clone(&queue));
        stripe.queue_count.store(queues.by_key.len() as u64, Relaxed);
        QueueRef::Shared(queue)
    }

    /// Removes the idle queues of the stripes with these indices, which wrap around.
    pub fn prune_stripes(&self, indices: std::ops::Range<usize>, now: u64) {
        for stripe in indices.take(STRIPE_COUNT).map(|index| &self.0[index % STRIPE_COUNT]) {
            if stripe.queue_count.load(Relaxed) != 0
                && let Some(mut queues) = try_lock_mutex(&stripe.queues)
            {
                stripe.prune_queues(&mut queues, now);
            }
        }
    }

    /// A copy of `key`, if it has a queue.
    pub fn find_key<Q: Hash + Eq + ?Sized>(&self, hash: u64, key: &Q) -> Option<K>
    where
        K: Borrow<Q>,
    {
        let stripe = &self.0[(hash >> 32) as usize % STRIPE_COUNT];
        lock_mutex(&stripe.queues).by_key.get_key_value(key).map(|(key, _)| key.clone())
    }

    pub fn collect_keys(&self) -> Vec<K> {
        self.0
            .iter()
            .flat_map(|stripe| {
                lock_mutex(&stripe.queues).by_key.keys().cloned().collect::<Vec<_>>()
            })
            .collect()
    }
}
