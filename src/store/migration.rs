//! Retire and migrate: how a policy is changed, a limiter is reset, and a window is resized or edited.
//!
//! The *owner*, who holds the settlement lock, publishes a plan beside the current generation and
//! then freezes its word. The frozen word and the plan determine the successor, so any thread that
//! loads a retired word builds one itself, and the first to finish wins. No decision waits for
//! the owner, who then publishes the winner in place of both.
//!
//! Generations are reference-counted and never reused, so a stale swap can only meet a retired word.
//! None refers to another, so a thread that holds an old one retains nothing more.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError};

use super::cache::create_cache_key;
use super::generation::{Generation, ReadTime, SinglePolicy};
use crate::algorithm::{Algorithm, Edit, Origin, saved::SavedState};
use crate::state::{AtomicState, Retired, UpdateError};
use crate::sync::{AtomicU64, OnceBox, RwLock, RwLockReadGuard, UnorderedU64, const_fn};

/// A thread's cache can outlive the limiter, so it holds no generation larger than this.
const MAX_CACHED_BYTES: usize = 2 << 20;

type Successor<P> = Arc<Generation<P>>;

/// A snapshot's state, to add to the member's own.
struct Addition {
    state: SavedState,
    /// The time that `state` counts from.
    as_of: u64,
    is_key: bool,
}

struct Plan<P: SinglePolicy> {
    policy: P,
    edit: Edit,
    /// Replaces `edit`.
    addition: Option<Addition>,
    /// The successor, and the time as of which it was built.
    result: OnceBox<(Successor<P>, u64)>,
}

impl<P: SinglePolicy> Plan<P> {
    fn run_migration(&self, current: &Generation<P>, time: ReadTime) -> (Successor<P>, u64) {
        let build_successor = || {
            let (word, now) = (current.word.retire_state(), time());
            let word =
                current.get_block().map_or(word, |block| block.add_untimed_charge(word, now));
            let (algorithm, next) = (current.policy.get_algorithm(), self.policy.get_algorithm());
            let (word, state) = match (&self.addition, self.edit) {
                (Some(Addition { state: added, as_of, is_key }), _) => {
                    let own = AtomicState::new(word).update_state(|frozen| {
                        algorithm.save_state(&current.state, frozen, *as_of)
                    });
                    let state =
                        &own.expect("the copy of the word is not retired").merge_with(added);
                    next.create_state(*as_of, Origin::Saved { state, is_key: *is_key })
                }
                (None, Edit::Reset) => next.create_state(now, Origin::Limiter),
                (None, edit) => algorithm.migrate_state(&current.state, word, now, next, edit),
            };
            Box::new((Arc::new(Generation::new(self.policy, word, state)), now))
        };
        self.result.get_or_init(build_successor).clone()
    }
}

/// The newest generation, or `None` for the first, and the plan to replace it.
type Link<P> = (Option<Successor<P>>, Option<Arc<Plan<P>>>);

/// What a member has once it has migrated.
struct Successors<P: SinglePolicy> {
    migration_count: AtomicU64,
    /// Two copies. The owner locks one at a time, so a reader can always take the other.
    links: [RwLock<Link<P>>; 2],
}

impl<P: SinglePolicy> Successors<P> {
    #[inline(always)]
    fn load_link(&self) -> RwLockReadGuard<'_, Link<P>> {
        loop {
            for copy in &self.links {
                if let Ok(link) = copy.try_read() {
                    return link;
                }
            }
        }
    }

    fn store_link(&self, link: &Link<P>) {
        for copy in &self.links {
            copy.write().unwrap_or_else(PoisonError::into_inner).clone_from(link);
        }
    }
}

/// A member's generations.
#[repr(C)]
pub struct Generations<P: SinglePolicy> {
    /// Inline, so that a limiter whose state never migrates pays for no indirection.
    pub first: Generation<P>,
    successors: OnceBox<Successors<P>>,
    /// 0 until the first migration. It is here so that a decision need not load `successors` first.
    cache_key: UnorderedU64,
    /// Whether threads may cache the current generation. A key's is not worth a cache entry.
    pub is_cacheable: bool,
}

impl<P: SinglePolicy> Generations<P> {
    const_fn! {
        pub const fn new(first: Generation<P>, is_cacheable: bool) -> Self {
            Self { first, successors: OnceBox::new(), cache_key: UnorderedU64::new(0), is_cacheable }
        }
    }

    #[inline]
    pub fn count_migrations(&self) -> u64 {
        // Relaxed: only a hint for accounting.
        self.successors.get().map_or(0, |successors| successors.migration_count.load(Relaxed))
    }

    #[inline(always)]
    fn load_newest(&self) -> Option<Successor<P>> {
        self.successors.get()?.load_link().0.clone()
    }

    /// The heap memory of the first generation and of the newest.
    pub fn get_heap_bytes(&self) -> usize {
        let overhead = size_of::<Successors<P>>() + size_of::<Generation<P>>() + 48;
        let get_bytes = |current: &Generation<P>| P::Algorithm::get_heap_bytes(&current.state);
        get_bytes(&self.first) + self.load_newest().map_or(0, |last| overhead + get_bytes(&last))
    }

    /// Runs `operation` on the successor in this thread's cache. That needs no validation: if it is
    /// out of date, its word is retired.
    #[inline(always)]
    pub fn with_cached<T>(&self, operation: impl FnOnce(&Generation<P>) -> T) -> Option<T> {
        let key = self.cache_key.load(Relaxed);
        P::with_cache(
            #[inline(always)]
            move |cache| cache.with_entry(key, operation),
        )?
    }

    /// As `with_cached` or, for a key, on the newest successor.
    #[inline(always)]
    pub fn with_last_used<T>(&self, operation: impl FnOnce(&Generation<P>) -> T) -> Option<T> {
        match self.is_cacheable {
            true => self.with_cached(operation),
            false => Some(operation(&*self.load_newest()?)),
        }
    }

    /// Runs `operation` on the last generation, even if it is evicted. The caller holds the
    /// settlement lock, so no migration is in progress.
    pub fn with_newest<T>(&self, operation: impl FnOnce(&Generation<P>) -> T) -> T {
        operation(self.load_newest().as_deref().unwrap_or(&self.first))
    }

    /// The newest generation, if it is larger than the first.
    pub fn load_grown(&self) -> Option<Successor<P>> {
        let get_bytes = |current: &Generation<P>| P::Algorithm::get_heap_bytes(&current.state);
        self.load_newest().filter(|newest| get_bytes(newest) > get_bytes(&self.first))
    }

    /// Evicts that generation, and returns it or a copy. The caller holds the settlement lock.
    pub fn take_grown_generation(&self, now: u64) -> Option<Generation<P>> {
        let newest = self.load_grown()?;
        let word = newest.word.retire_state();
        self.successors.get()?.store_link(&(None, None));
        let generation =
            Arc::try_unwrap(newest).map(|own| Generation::new(own.policy, word, own.state));
        // A racing call may still write to the pool.
        Some(generation.unwrap_or_else(|shared| {
            let algorithm = shared.policy.get_algorithm();
            let (word, state) =
                algorithm.migrate_state(&shared.state, word, now, algorithm, Edit::None);
            Generation::new(shared.policy, word, state)
        }))
    }

    /// Runs `operation` on the generation in force, following migrations.
    #[inline(always)]
    pub fn with_current<T>(
        &self,
        time: ReadTime,
        mut operation: impl FnMut(&Generation<P>) -> Result<T, UpdateError>,
    ) -> Result<T, UpdateError> {
        let mut successor: Option<Successor<P>> = None;
        loop {
            let result = operation(successor.as_deref().unwrap_or(&self.first));
            if !matches!(result, Err(UpdateError::Retired)) {
                successor.into_iter().for_each(|current| self.cache_successor(current));
                return result;
            }
            successor = Some(self.find_successor(successor, time)?);
        }
    }

    /// The generation to try after `retired`, or after the first.
    #[inline(never)]
    fn find_successor(
        &self,
        retired: Option<Successor<P>>,
        time: ReadTime,
    ) -> Result<Successor<P>, Retired> {
        let successors = self.successors.get().ok_or(Retired)?;
        if self.is_cacheable
            && let Some(Some(cached)) =
                P::with_cache(|cache| cache.take_entry(self.cache_key.load(Relaxed)))
        {
            return Ok(cached);
        }
        // Both copies had a plan for `retired` before it was retired, unless it was evicted.
        let (newest, plan) = successors.load_link().clone();
        match newest {
            Some(newest) if retired.as_ref().is_none_or(|old| !Arc::ptr_eq(old, &newest)) => {
                Ok(newest)
            }
            _ => Ok(plan
                .ok_or(Retired)?
                .run_migration(retired.as_deref().unwrap_or(&self.first), time)
                .0),
        }
    }

    #[inline(never)]
    fn cache_successor(&self, current: Successor<P>) {
        if self.is_cacheable && P::Algorithm::get_heap_bytes(&current.state) <= MAX_CACHED_BYTES {
            P::with_cache(|cache| cache.store_entry(self.cache_key.load(Relaxed), current));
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
        self.run_plan(policy, edit, None, time)
    }

    /// As `migrate_state`, to a successor that also has the use in `state`.
    #[cfg(feature = "serde")]
    pub fn migrate_with_saved_state(
        &self,
        state: SavedState,
        as_of: u64,
        time: ReadTime,
    ) -> Result<(), Retired> {
        let addition = Addition { state, as_of, is_key: !self.is_cacheable };
        self.run_plan(None, Edit::None, Some(addition), time).map(drop)
    }

    fn run_plan(
        &self,
        policy: Option<&P>,
        edit: Edit,
        addition: Option<Addition>,
        time: ReadTime,
    ) -> Result<(u64, u64), Retired> {
        let successors = self.successors.get_or_init(|| {
            let links = [(); 2].map(|()| RwLock::new((None, None)));
            self.cache_key.store(if self.is_cacheable { create_cache_key() } else { 0 }, Relaxed);
            Box::new(Successors { migration_count: AtomicU64::new(0), links })
        });
        let newest = self.load_newest();
        let current = newest.as_deref().unwrap_or(&self.first);
        current.word.load_state()?;
        let policy = *policy.unwrap_or(&current.policy);
        let plan = Arc::new(Plan { policy, edit, addition, result: OnceBox::new() });
        successors.store_link(&(newest.clone(), Some(Arc::clone(&plan))));
        let (successor, migrated_at) = plan.run_migration(current, time);
        successors.store_link(&(Some(successor), None));
        successors.migration_count.fetch_add(1, Relaxed);
        Ok((current.word.retire_state(), migrated_at))
    }
}
