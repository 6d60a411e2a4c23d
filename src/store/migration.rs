//! Retire and migrate: how a policy is changed, a window is resized, and a window is settled.
//!
//! The *owner*, who holds the settlement lock, attaches a plan to the current generation and
//! freezes its word. The frozen word and the plan determine the successor, so any thread that
//! loads a retired word builds one itself, and the first to finish wins. No decision waits for
//! the owner. The owner then publishes the winner and unlinks it from the old generation, so that
//! a thread that still holds the old one retains nothing more.
//!
//! Generations are reference-counted and never reused, so a stale swap can only meet a retired word.

use std::sync::Arc;
use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::cache::{create_cache_key, store_cached, with_cached};
use super::generation::Generation;
use super::member::Parameters;
use super::{ReadTime, Stored};
use crate::algorithm::{Algorithm, Edit};
use crate::state::{Retired, UpdateError};
use crate::sync::{AtomicU64, OnceBox, RwLock};

/// A thread's cache can outlive the limiter, so it holds no generation larger than this.
const MAX_CACHED_BYTES: usize = 1 << 20;

/// Readers only ever try this lock. It is write-locked only after they have been sent elsewhere.
struct Link<P: Parameters>(RwLock<Option<Arc<Generation<P>>>>);

impl<P: Parameters> Link<P> {
    fn try_load(&self) -> Option<Arc<Generation<P>>> {
        self.0.try_read().ok()?.clone()
    }

    fn store(&self, generation: Option<Arc<Generation<P>>>) {
        let mut link = self.0.write().unwrap_or_else(PoisonError::into_inner);
        let replaced = core::mem::replace(&mut *link, generation);
        drop((link, replaced));
    }
}

pub struct Migration<P: Parameters> {
    policy: P,
    edit: Edit,
    /// The successor, and the time as of which it was built.
    result: OnceBox<(Link<P>, u64)>,
}

impl<P: Parameters> Generation<P> {
    /// Completes this generation's migration. Without one, it has been evicted.
    fn complete_migration(&self, time: ReadTime<'_>) -> Stored<&(Link<P>, u64)> {
        let Migration { policy, edit, result } = self.migration.get().ok_or(Retired)?;
        Ok(result.get_or_init(|| {
            let word = self.word.retire_state();
            let now = time();
            let (word, state) = self.policy.get_algorithm().migrate_state(
                &self.state,
                word,
                now,
                policy.get_algorithm(),
                *edit,
            );
            Box::new((Link(RwLock::new(Some(Arc::new(Self::new(*policy, word, state))))), now))
        }))
    }
}

/// The generations after the first.
pub struct Successors<P: Parameters> {
    /// The migrations published. Its lowest bit selects the current link.
    version: AtomicU64,
    links: [Link<P>; 2],
    cache_key: Option<u64>,
}

impl<P: Parameters> Successors<P> {
    /// The memory that a migrated member takes besides its states' own.
    #[cfg(feature = "keyed")]
    pub const HEAP_BYTES: usize =
        size_of::<Self>() + size_of::<Migration<P>>() + size_of::<Generation<P>>() + 128;

    pub fn new(is_cacheable: bool) -> Self {
        let links = [(); 2].map(|()| Link(RwLock::new(None)));
        Self { version: AtomicU64::new(0), links, cache_key: is_cacheable.then(create_cache_key) }
    }

    #[cfg(feature = "keyed")]
    #[inline]
    pub fn get_version(&self) -> u64 {
        // Relaxed: only a hint for accounting.
        self.version.load(Relaxed)
    }

    /// The newest published generation, unless that is the first.
    fn load_current(&self) -> Option<Arc<Generation<P>>> {
        loop {
            // Pairs with the store in `migrate_current`. The read-modify-write of the retry sees
            // the version that made the link fail.
            let version = self.version.load(Acquire);
            if version == 0 {
                return None;
            }
            if let Some(generation) = self.links[version as usize % 2].try_load() {
                return Some(generation);
            }
            self.version.fetch_add(0, Acquire);
        }
    }

    /// Runs `operation` on the generation in this thread's cache or, for a key, on the newest.
    #[inline(always)]
    pub fn with_last_used<T>(&self, operation: impl FnOnce(&Generation<P>) -> T) -> Option<T> {
        match self.cache_key {
            Some(key) => with_cached(key, operation),
            None => self.load_current().as_deref().map(operation),
        }
    }

    /// Runs `operation` on the generation in force, given that `first` is retired.
    #[inline(always)]
    pub fn with_current<T>(
        &self,
        first: &Generation<P>,
        time: &impl Fn() -> u64,
        mut operation: impl FnMut(&Generation<P>) -> Result<T, UpdateError>,
    ) -> Result<T, UpdateError> {
        // A cached generation needs no validation: if it is out of date, its word is retired.
        match self.with_last_used(&mut operation) {
            None | Some(Err(UpdateError::Retired)) => {
                self.find_current(first, time, &mut operation)
            }
            Some(result) => result,
        }
    }

    #[inline(never)]
    fn find_current<T>(
        &self,
        first: &Generation<P>,
        time: ReadTime<'_>,
        operation: &mut dyn FnMut(&Generation<P>) -> Result<T, UpdateError>,
    ) -> Result<T, UpdateError> {
        let mut current = self.load_current();
        loop {
            let generation = current.as_deref().unwrap_or(first);
            match operation(generation) {
                Err(UpdateError::Retired) => {
                    current = generation.complete_migration(time)?.0.try_load().or_else(|| {
                        // The owner has unlinked it, so it is published.
                        self.version.fetch_add(0, Acquire);
                        self.load_current()
                    });
                }
                result => {
                    if let Some((key, current)) = self.cache_key.zip(current)
                        && P::Algorithm::get_heap_bytes(&current.state) <= MAX_CACHED_BYTES
                    {
                        store_cached(key, current);
                    }
                    return result;
                }
            }
        }
    }

    /// Migrates to `policy`, or to the same one, and returns the time of the change. The caller
    /// holds the settlement lock.
    pub fn migrate_current(
        &self,
        first: &Generation<P>,
        policy: Option<&P>,
        edit: Edit,
        time: ReadTime<'_>,
    ) -> Stored<u64> {
        let current = self.load_current();
        let current = current.as_deref().unwrap_or(first);
        current.word.load_state()?;
        let policy = *policy.unwrap_or(&current.policy);
        current
            .migration
            .get_or_init(|| Box::new(Migration { policy, edit, result: OnceBox::new() }));
        let (link, migrated_at) = current.complete_migration(time)?;
        // Relaxed: only the holder of the lock writes it.
        let version = self.version.load(Relaxed) as usize;
        self.links[(version + 1) % 2]
            .store(link.0.read().unwrap_or_else(PoisonError::into_inner).clone());
        self.version.store(version as u64 + 1, Release);
        self.links[version % 2].store(None);
        link.store(None);
        Ok(*migrated_at)
    }
}
