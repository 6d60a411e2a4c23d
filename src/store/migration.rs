//! Retire and migrate: how a policy is changed, a limiter is reset, and a window is resized or settled.
//!
//! The *owner*, who holds the settlement lock, attaches a plan to the current generation and
//! freezes its word. The frozen word and the plan determine the successor, so any thread that
//! loads a retired word builds one itself, and the first to finish wins. No decision waits for
//! the owner. The owner then publishes the winner and unlinks it from the old generation, so that
//! a thread that still holds the old one retains nothing more.
//!
//! Generations are reference-counted and never reused, so a stale swap can only meet a retired word.

use std::any::Any;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, PoisonError};

use super::cache::{CachedGeneration, create_cache_key, store_cached, with_cached};
use super::{Attempt, AttemptMode, Generation, ReadTime, SinglePolicy};
use crate::algorithm::{Algorithm, Edit, Origin, Reservation, block::BlockOutcome};
use crate::state::{Retired, UpdateError};
use crate::sync::{AtomicU64, OnceBox, RwLock, const_fn, mark_cold};

/// A thread's cache can outlive the limiter, so it holds no generation larger than this.
const MAX_CACHED_BYTES: usize = 1 << 20;

/// Readers only ever try this lock. It is write-locked only after they have been sent elsewhere.
struct Link<P: SinglePolicy>(RwLock<Option<Arc<Node<P>>>>);

impl<P: SinglePolicy> Link<P> {
    fn try_load(&self) -> Option<Arc<Node<P>>> {
        self.0.try_read().ok()?.clone()
    }

    fn store(&self, node: Option<Arc<Node<P>>>) {
        let mut link = self.0.write().unwrap_or_else(PoisonError::into_inner);
        let replaced = core::mem::replace(&mut *link, node);
        drop((link, replaced));
    }
}

struct Migration<P: SinglePolicy> {
    policy: P,
    edit: Edit,
    /// The successor, and the time as of which it was built.
    result: OnceBox<(Link<P>, u64)>,
}

#[repr(C)]
struct Node<P: SinglePolicy> {
    generation: Generation<P>,
    migration: OnceBox<Migration<P>>,
}

impl<P: SinglePolicy> Node<P> {
    /// Out of line, so that an untimed grant saves no registers.
    #[inline(never)]
    fn attempt_in_place(&self, n: u64, has_blocks: bool, time: ReadTime, result: &mut Attempt) {
        let mode = if has_blocks { AttemptMode::Blocks } else { AttemptMode::Timed };
        *result = self.generation.attempt_request(n, mode, time);
    }

    /// Completes this generation's migration. Without one, it has been evicted.
    fn complete_migration(&self, time: ReadTime) -> Result<&(Link<P>, u64), Retired> {
        let Migration { policy: next, edit, result } = self.migration.get().ok_or(Retired)?;
        Ok(result.get_or_init(|| {
            let Generation { word, state, policy, .. } = &self.generation;
            let (word, now) = (word.retire_state(), time());
            let block = self.generation.get_block();
            let word = block.map_or(word, |block| block.add_untimed_charge(word, now));
            let (algorithm, next_algorithm) = (policy.get_algorithm(), next.get_algorithm());
            let (word, state) = match *edit {
                Edit::Reset => next_algorithm.create_state(now, Origin::Limiter),
                edit => algorithm.migrate_state(state, word, now, next_algorithm, edit),
            };
            let generation = Generation::new(*next, word, state);
            let node = Arc::new(Self { generation, migration: OnceBox::new() });
            Box::new((Link(RwLock::new(Some(node))), now))
        }))
    }
}

impl<P: SinglePolicy> CachedGeneration for Node<P> {
    fn attempt_request(
        &self,
        permits: u64,
        has_blocks: bool,
        time: ReadTime,
        result: &mut Attempt,
    ) {
        let generation = &self.generation;
        if let Some(block) = generation.get_block()
            && let Ok(mut observed) = generation.word.load_state()
            && let BlockOutcome::Granted { start } = block.attempt_grant(&mut observed, permits)
        {
            return *result = Attempt::Untimed { start };
        }
        self.attempt_in_place(permits, has_blocks, time, result);
    }
}

/// The generations after the first.
struct Successors<P: SinglePolicy> {
    cache_key: Option<u64>,
    /// The migrations published. Its lowest bit selects the current link.
    version: AtomicU64,
    links: [Link<P>; 2],
}

impl<P: SinglePolicy> Successors<P> {
    /// The newest published generation, unless that is the first.
    fn load_newest(&self) -> Option<Arc<Node<P>>> {
        loop {
            // Pairs with the store in `migrate_state`. The read-modify-write of the retry sees
            // the version that made the link fail.
            let version = self.version.load(Acquire);
            if version == 0 {
                return None;
            }
            if let Some(node) = self.links[version as usize % 2].try_load() {
                return Some(node);
            }
            self.version.fetch_add(0, Acquire);
        }
    }
}

/// A member's generations.
#[repr(C)]
pub struct Generations<P: SinglePolicy> {
    /// Inline, so that a limiter whose state never migrates pays for no indirection.
    first: Node<P>,
    successors: OnceBox<Successors<P>>,
    /// Whether threads may cache the current generation. A key's is not worth a cache entry.
    is_cacheable: bool,
}

impl<P: SinglePolicy> Generations<P> {
    const_fn! {
        pub const fn new(generation: Generation<P>, is_cacheable: bool) -> Self {
            let first = Node { generation, migration: OnceBox::new() };
            Self { first, successors: OnceBox::new(), is_cacheable }
        }
    }

    #[inline(always)]
    pub fn get_first(&self) -> &Generation<P> {
        &self.first.generation
    }

    #[inline]
    pub fn count_migrations(&self) -> u64 {
        // Relaxed: only a hint for accounting.
        self.successors.get().map_or(0, |successors| successors.version.load(Relaxed))
    }

    /// The heap memory of the first generation and of the newest.
    pub fn get_heap_bytes(&self) -> usize {
        let overhead =
            size_of::<Successors<P>>() + size_of::<Migration<P>>() + size_of::<Node<P>>() + 128;
        let newest = self.successors.get().and_then(Successors::load_newest);
        P::Algorithm::get_heap_bytes(&self.get_first().state)
            + newest
                .map_or(0, |node| overhead + P::Algorithm::get_heap_bytes(&node.generation.state))
    }

    /// Runs `operation` on the successor in this thread's cache or, for a key, on the newest. It
    /// needs no validation: if it is out of date, its word is retired.
    #[inline(always)]
    pub fn with_last_used<T>(&self, operation: impl FnOnce(&Generation<P>) -> T) -> Option<T> {
        let successors = self.successors.get()?;
        match successors.cache_key {
            Some(key) => with_cached(key, |cached| {
                (cached as &dyn Any)
                    .downcast_ref()
                    .map(|node: &Node<P>| operation(&node.generation))
            })?,
            None => successors.load_newest().map(|node| operation(&node.generation)),
        }
    }

    /// As [`Generation::attempt_request`], on the generation of `with_last_used`.
    #[inline(always)]
    pub fn attempt_on_successor(
        &self,
        permits: u64,
        mode: AttemptMode<P>,
        time: impl Fn() -> u64,
    ) -> Attempt {
        mark_cold();
        let mut result = Attempt::Retired;
        match mode {
            // Beside an untimed grant, even one more call counts.
            AttemptMode::Blocks => self.attempt_on_cached(permits, true, &{ time }, &mut result),
            _ => self.attempt_out_of_line(permits, mode, time, &mut result),
        }
        match result {
            // As a plain grant it is checked against the sequence, which tells its policy.
            Attempt::Untimed { start } => Attempt::Granted(Reservation::untimed(start)),
            result => result,
        }
    }

    #[inline(always)]
    fn attempt_on_cached(&self, n: u64, has_blocks: bool, time: ReadTime, result: &mut Attempt) {
        if let Some(key) = self.successors.get().and_then(|successors| successors.cache_key) {
            with_cached(key, |cached| cached.attempt_request(n, has_blocks, time, result));
        }
    }

    #[inline(never)]
    fn attempt_out_of_line(
        &self,
        permits: u64,
        mode: AttemptMode<P>,
        time: impl Fn() -> u64,
        result: &mut Attempt,
    ) {
        if self.is_cacheable {
            self.attempt_on_cached(permits, false, &time, result);
        } else if let Some(node) = self.successors.get().and_then(Successors::load_newest) {
            *result = node.generation.attempt_request(permits, mode, time);
        }
    }

    /// Runs `operation` on the last generation, even if it is evicted. The caller holds the
    /// settlement lock, so no migration is in progress.
    pub fn with_newest<T>(&self, operation: impl FnOnce(&Generation<P>) -> T) -> T {
        let newest = self.successors.get().and_then(Successors::load_newest);
        operation(&newest.as_deref().unwrap_or(&self.first).generation)
    }

    /// Runs `operation` on the generation in force, following migrations.
    #[inline]
    pub fn with_current<T>(
        &self,
        time: ReadTime,
        mut operation: impl FnMut(&Generation<P>) -> Result<T, UpdateError>,
    ) -> Result<T, UpdateError> {
        match operation(self.get_first()) {
            Err(UpdateError::Retired) => self.with_successor(time, &mut operation),
            result => result,
        }
    }

    #[inline(never)]
    fn with_successor<T>(
        &self,
        time: ReadTime,
        operation: &mut dyn FnMut(&Generation<P>) -> Result<T, UpdateError>,
    ) -> Result<T, UpdateError> {
        match self.with_last_used(&mut *operation) {
            None | Some(Err(UpdateError::Retired)) => {}
            Some(result) => return result,
        }
        let successors = self.successors.get().ok_or(Retired)?;
        let mut current = successors.load_newest();
        loop {
            let node = current.as_deref().unwrap_or(&self.first);
            let result = operation(&node.generation);
            if !matches!(result, Err(UpdateError::Retired)) {
                if let Some((key, node)) = successors.cache_key.zip(current)
                    && P::Algorithm::get_heap_bytes(&node.generation.state) <= MAX_CACHED_BYTES
                {
                    store_cached(key, node);
                }
                return result;
            }
            current = node.complete_migration(time)?.0.try_load().or_else(|| {
                // The owner has unlinked it, so it is published.
                successors.version.fetch_add(0, Acquire);
                successors.load_newest()
            });
        }
    }

    /// Migrates to `policy`, or to the same one, and returns the last word and the time of the
    /// change. The caller holds the settlement lock.
    pub fn migrate_state(
        &self,
        policy: Option<&P>,
        edit: Edit,
        time: ReadTime,
    ) -> Result<(u64, u64), Retired> {
        let successors = self.successors.get_or_init(|| {
            let links = [(); 2].map(|()| Link(RwLock::new(None)));
            let cache_key = self.is_cacheable.then(create_cache_key);
            Box::new(Successors { cache_key, version: AtomicU64::new(0), links })
        });
        let newest = successors.load_newest();
        let node = newest.as_deref().unwrap_or(&self.first);
        node.generation.word.load_state()?;
        let policy = *policy.unwrap_or(&node.generation.policy);
        node.migration.get_or_init(|| Box::new(Migration { policy, edit, result: OnceBox::new() }));
        let (link, migrated_at) = node.complete_migration(time)?;
        // Relaxed: only the holder of the lock writes it.
        let (version, links) = (successors.version.load(Relaxed), &successors.links);
        let successor = link.0.read().unwrap_or_else(PoisonError::into_inner).clone();
        links[(version + 1) as usize % 2].store(successor);
        successors.version.store(version + 1, Release);
        links[version as usize % 2].store(None);
        link.store(None);
        Ok((node.generation.word.retire_state(), *migrated_at))
    }
}
