//! The sharded key table: its budget, its locks, and lookups that take none.

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;

use super::KeyHasher;
use super::guard::ShardGuard;
use super::memory::ArcCells;
use super::overflow::Overflow;
use super::plans::PlanList;
use super::shard::{DefaultPolicy, Shard, ShardTable};
use super::state::KeyState;
use crate::policy::Policy;
use crate::state::UpdateError;
use crate::store::{LockMode, create_state_id};
use crate::sync::{AtomicU64, Mutex, lock_mutex, run_cold};

/// More would shorten a rebuild, but their tables would not stay in the cache: with 512, a decision
/// on one of 10,000 keys took a tenth longer.
const MAX_SHARD_COUNT: usize = if cfg!(atomic_limiter_loom) { 1 } else { 128 };
const MIN_KEYS_PER_SHARD: usize = 128;

#[derive(Clone, Copy)]
pub struct Budget {
    pub max_keys: usize,
    pub max_bytes: u64,
}

/// Plain counters that order nothing.
pub struct Usage {
    pub key_count: AtomicU64,
    pub bytes: AtomicU64,
    pub overflow_count: AtomicU64,
}

pub type ShardCell<K, P> = Option<Box<Shard<K, P>>>;

pub struct KeyTable<K, P: Policy, S> {
    pub tables: ArcCells<ShardTable<K, P>>,
    pub shard_mask: usize,
    pub hasher: S,
    /// Tells keys apart where the user's hasher does not.
    identity_hasher: KeyHasher,
    pub state_id: u64,
    /// When the next step of eviction is due. Only a hint.
    pub next_sweep_at: AtomicU64,
    pub shards: Box<[Mutex<ShardCell<K, P>>]>,
    pub default: Mutex<Arc<DefaultPolicy<P>>>,
    /// Relaxed: a new limit may apply a moment late.
    max_keys: AtomicU64,
    max_bytes: AtomicU64,
    pub usage: CachePadded<Usage>,
    pub overflow: Overflow,
    pub plans: PlanList<P>,
    /// The shard that eviction visits next.
    pub sweep_cursor: Mutex<usize>,
}

impl<K: Hash + Eq + Clone, P: Policy, S: BuildHasher> KeyTable<K, P, S> {
    pub fn new(policy: P, hasher: S, budget: Budget) -> Self {
        let mut table = Self {
            tables: ArcCells::new(0),
            shard_mask: 0,
            hasher,
            identity_hasher: KeyHasher::default(),
            state_id: create_state_id(),
            next_sweep_at: AtomicU64::new(0),
            shards: Box::new([]),
            default: Mutex::new(DefaultPolicy::new(policy, 1)),
            max_keys: AtomicU64::new(0),
            max_bytes: AtomicU64::new(0),
            usage: CachePadded::new(Usage {
                key_count: AtomicU64::new(0),
                bytes: AtomicU64::new(0),
                overflow_count: AtomicU64::new(0),
            }),
            overflow: Overflow::new(),
            plans: PlanList::new(),
            sweep_cursor: Mutex::new(0),
        };
        table.configure_budget(budget);
        table
    }

    pub fn set_budget(&self, budget: Budget) {
        self.max_keys.store(budget.max_keys as u64, Relaxed);
        self.max_bytes.store(budget.max_bytes, Relaxed);
    }

    #[inline]
    pub fn get_budget(&self) -> Budget {
        Budget {
            max_keys: self.max_keys.load(Relaxed) as usize,
            max_bytes: self.max_bytes.load(Relaxed),
        }
    }

    /// An unused table also gets a number of shards to suit the budget.
    pub fn configure_budget(&mut self, budget: Budget) {
        self.set_budget(budget);
        if self.shards.iter().all(|shard| lock_mutex(shard).is_none()) {
            let shard_count =
                1 << (budget.max_keys / MIN_KEYS_PER_SHARD).clamp(1, MAX_SHARD_COUNT).ilog2();
            (self.tables, self.shard_mask) = (ArcCells::new(shard_count), shard_count - 1);
            self.shards = (0..shard_count).map(|_| Mutex::new(None)).collect();
        }
    }

    #[inline(always)]
    pub fn compute_hash<Q: Hash + ?Sized>(&self, key: &Q) -> u64 {
        // The table uses the high bits, which a user's hasher may leave constant.
        self.hasher.hash_one(key).wrapping_mul(0x9E37_79B9_7F4A_7C15)
    }

    pub fn compute_key_id<Q: Hash + ?Sized>(&self, key: &Q) -> u64 {
        self.identity_hasher.hash_one(key)
    }

    #[inline(always)]
    pub fn get_shard_index(&self, hash: u64) -> usize {
        (hash >> 55) as usize & self.shard_mask
    }

    #[inline(always)]
    pub fn get_state_id(&self, hash: u64) -> u64 {
        self.state_id.wrapping_add(hash)
    }

    #[inline]
    pub fn lock_shard(&self, index: usize) -> ShardGuard<'_, K, P, S> {
        self.try_lock_shard(index, LockMode::Wait).expect("the caller has waited")
    }

    #[inline(always)]
    pub fn try_lock_shard(
        &self,
        index: usize,
        lock_mode: LockMode,
    ) -> Option<ShardGuard<'_, K, P, S>> {
        let mut cell = lock_mode.lock_mutex(&self.shards[index])?;
        cell.get_or_insert_with(|| {
            run_cold(|| Box::new(Shard::new(Arc::clone(&lock_mutex(&self.default)))))
        });
        Some(ShardGuard { owner: self, index, cell })
    }

    /// Locks each shard that has been used, in turn.
    pub fn iter_shards(&self) -> impl Iterator<Item = ShardGuard<'_, K, P, S>> {
        let shards = self.shards.iter().enumerate().map(|(index, shard)| ShardGuard {
            owner: self,
            index,
            cell: lock_mutex(shard),
        });
        shards.filter(|shard| shard.cell.is_some())
    }

    /// Runs `operation` on the key's state without a lock, following promotions and rebuilds. `None`
    /// if there is no such key, or the operation fails on a state that is not retired.
    #[inline]
    pub fn with_state<Q: Eq + ?Sized, T>(
        &self,
        hash: u64,
        key: &Q,
        operation: impl Fn(KeyState<P>) -> Result<T, UpdateError>,
    ) -> Option<T>
    where
        K: Borrow<Q>,
    {
        loop {
            let guard = self.tables.load_cell(self.get_shard_index(hash))?;
            let mut followed: Option<Arc<ShardTable<K, P>>> = None;
            loop {
                let table = followed.as_deref().unwrap_or(&guard);
                // Loaded before the lookup, which then sees every key that this table will ever have.
                let successor = table.successor.get();
                if let Some((index, word)) =
                    table.slots.find_key(hash, |stored| stored.borrow() == key)
                {
                    while let Some(state) = table.get_state(&self.plans, index, word) {
                        let is_inline = matches!(state, KeyState::Inline(_));
                        match operation(state) {
                            Ok(result) => return Some(result),
                            Err(UpdateError::Retired) if is_inline => {}
                            Err(UpdateError::Retired) => break,
                            // The successor's copy of a state is not final until that is retired.
                            Err(_) => return None,
                        }
                    }
                }
                match successor.map(std::sync::Weak::upgrade) {
                    Some(Some(next)) => followed = Some(next),
                    Some(None) => break,
                    None if table.successor.get().is_some() => {}
                    None => return None,
                }
            }
        }
    }
}
