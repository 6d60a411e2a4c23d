//! A thread's references to the generations that it used last, so that a decision after a
//! migration writes no reference count.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::sync::UnorderedU64;

const ENTRY_COUNT: usize = 8;

type Entry<T> = RefCell<Option<(u64, Arc<T>)>>;

/// Each policy has a thread-local one, since a downcast would cost as much as an untimed grant.
pub struct ThreadCache<T>([Entry<T>; ENTRY_COUNT]);

/// Consecutive, so that limiters that change at about the same time use different entries.
pub fn create_cache_key() -> u64 {
    static NEXT: UnorderedU64 = UnorderedU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

impl<T> ThreadCache<T> {
    pub(crate) const fn new() -> Self {
        Self([const { RefCell::new(None) }; ENTRY_COUNT])
    }

    #[inline(always)]
    pub(super) fn with_entry<R>(&self, key: u64, operation: impl FnOnce(&T) -> R) -> Option<R> {
        let entry = self.0[key as usize % ENTRY_COUNT].try_borrow().ok()?;
        Some(operation(&entry.as_ref().filter(|(cached_key, _)| *cached_key == key)?.1))
    }

    pub(super) fn take_entry(&self, key: u64) -> Option<Arc<T>> {
        let mut entry = self.0[key as usize % ENTRY_COUNT].try_borrow_mut().ok()?;
        Some(entry.take_if(|(cached_key, _)| *cached_key == key)?.1)
    }

    pub(super) fn store_entry(&self, key: u64, value: Arc<T>) {
        // The entry is borrowed if a user's clock calls a limiter.
        if let Ok(mut entry) = self.0[key as usize % ENTRY_COUNT].try_borrow_mut() {
            *entry = Some((key, value));
        }
    }
}
