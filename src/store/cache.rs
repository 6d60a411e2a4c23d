//! Each thread's references to the generations that it used last, so that a decision after a
//! migration writes no reference count.

use std::any::Any;
use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{Attempt, ReadTime};
use crate::sync::thread_local;

const ENTRY_COUNT: usize = 8;

/// A generation of any policy. A decision calls it directly, since a downcast would cost as much
/// as an untimed grant.
pub trait CachedGeneration: Any {
    /// It sets `result` in place, since the wide loads of a copy would stall on narrow stores.
    fn attempt_request(&self, permits: u64, has_blocks: bool, time: ReadTime, result: &mut Attempt);
}

type Entry = RefCell<Option<(u64, Arc<dyn CachedGeneration>)>>;

thread_local!(static ENTRIES: [Entry; ENTRY_COUNT] = const { [const { RefCell::new(None) }; ENTRY_COUNT] });

/// Consecutive, so that limiters that change at about the same time use different entries.
pub fn create_cache_key() -> u64 {
    // A plain counter that orders nothing.
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

#[inline(always)]
pub fn with_cached<R>(key: u64, operation: impl FnOnce(&dyn CachedGeneration) -> R) -> Option<R> {
    let lookup = ENTRIES.try_with(
        #[inline(always)]
        |entries| {
            let entry = entries[key as usize % ENTRY_COUNT].try_borrow().ok()?;
            let (_, value) = entry.as_ref().filter(|(cached_key, _)| *cached_key == key)?;
            Some(operation(&**value))
        },
    );
    lookup.ok().flatten()
}

pub fn store_cached(key: u64, value: Arc<dyn CachedGeneration>) {
    // The entry is borrowed if a user's clock calls a limiter, and gone while the thread exits.
    let _ = ENTRIES.try_with(|entries| {
        entries[key as usize % ENTRY_COUNT]
            .try_borrow_mut()
            .map(|mut entry| entry.replace((key, value)))
            .ok()
    });
}
