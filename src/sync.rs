//! Synchronisation primitives: the platform's, or loom's when `loom-tests` compiles this source.

#[cfg(all(target_has_atomic = "64", not(atomic_limiter_loom)))]
pub(crate) use core::sync::atomic::AtomicU64;
#[cfg(not(target_has_atomic = "64"))]
pub(crate) use portable_atomic::AtomicU64;
// For a value that orders nothing and that no result depends on, so that loom need not explore it.
#[cfg(target_has_atomic = "64")]
pub(crate) use core::sync::atomic::AtomicU64 as UnorderedU64;
#[cfg(not(target_has_atomic = "64"))]
pub(crate) use portable_atomic::AtomicU64 as UnorderedU64;
#[cfg(not(feature = "std"))]
pub(crate) use spin::{Mutex, MutexGuard, lock_mutex, try_lock_mutex};
#[cfg(atomic_limiter_loom)]
pub(crate) use {
    loom::sync::{Mutex, MutexGuard, OnceBox, RwLock, RwLockReadGuard, atomic::AtomicU64},
    loom::thread_local,
};
#[cfg(all(feature = "std", not(atomic_limiter_loom)))]
pub(crate) use {
    once_cell::race::OnceBox,
    std::sync::{Mutex, MutexGuard, RwLock, RwLockReadGuard},
    std::thread_local,
};

/// Without `std`, a state has no successors.
pub(crate) const CAN_MIGRATE: bool = cfg!(feature = "std");

/// Declares a `const fn`, without the `const` under loom, whose atomics are built at run time.
macro_rules! const_fn {
    ($(#[$attribute:meta])* $visibility:vis const fn $($rest:tt)*) => {
        #[cfg(not(atomic_limiter_loom))]
        $(#[$attribute])* $visibility const fn $($rest)*
        #[cfg(atomic_limiter_loom)]
        $(#[$attribute])* $visibility fn $($rest)*
    };
}
pub(crate) use const_fn;

/// Ignores poisoning: a panic in a user's key, clock or waker must not close the limiter.
#[cfg(feature = "std")]
pub(crate) fn lock_mutex<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// As [`lock_mutex`], but never waits.
#[cfg(feature = "std")]
pub(crate) fn try_lock_mutex<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(std::sync::TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(std::sync::TryLockError::WouldBlock) => None,
    }
}

/// Tries the lock a bounded number of times, so that a suspended holder cannot stall the caller.
pub(crate) fn lock_mutex_bounded<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    const ATTEMPT_COUNT: usize = if cfg!(atomic_limiter_loom) { 2 } else { 200 };
    let backoff = crossbeam_utils::Backoff::new();
    (0..ATTEMPT_COUNT).find_map(|_| {
        try_lock_mutex(mutex).or_else(|| {
            backoff.snooze();
            #[cfg(atomic_limiter_loom)]
            loom::thread::yield_now();
            None
        })
    })
}

/// A spin lock for `no_std`. The holder owns the value, and puts it back on unlocking.
#[cfg(not(feature = "std"))]
mod spin {
    use core::ops::{Deref, DerefMut};

    use crossbeam_utils::atomic::AtomicCell;

    pub(crate) struct Mutex<T>(AtomicCell<Option<T>>);

    pub(crate) struct MutexGuard<'a, T>(&'a Mutex<T>, Option<T>);

    impl<T> Mutex<T> {
        pub(crate) const fn new(value: T) -> Self {
            Self(AtomicCell::new(Some(value)))
        }
    }

    pub(crate) fn try_lock_mutex<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
        mutex.0.take().map(|value| MutexGuard(mutex, Some(value)))
    }

    pub(crate) fn lock_mutex<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
        loop {
            if let Some(guard) = super::lock_mutex_bounded(mutex) {
                return guard;
            }
        }
    }

    impl<T> Deref for MutexGuard<'_, T> {
        type Target = T;

        fn deref(&self) -> &T {
            self.1.as_ref().expect("the guard holds the value until it is dropped")
        }
    }

    impl<T> DerefMut for MutexGuard<'_, T> {
        fn deref_mut(&mut self) -> &mut T {
            self.1.as_mut().expect("the guard holds the value until it is dropped")
        }
    }

    impl<T> Drop for MutexGuard<'_, T> {
        fn drop(&mut self) {
            self.0.0.store(self.1.take());
        }
    }
}

#[cfg(feature = "std")]
pub(crate) fn get_core_count() -> usize {
    static CORE_COUNT: std::sync::LazyLock<usize> =
        std::sync::LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    if cfg!(atomic_limiter_loom) { 1 } else { *CORE_COUNT }
}

#[cfg(all(feature = "keyed", not(atomic_limiter_loom)))]
pub(crate) use core::sync::atomic::AtomicPtr;
#[cfg(atomic_limiter_loom)]
pub(crate) use loom::{cell::UnsafeCell, sync::atomic::AtomicPtr};

/// `core`'s cell with loom's interface, through which loom checks each access.
#[cfg(all(feature = "keyed", not(atomic_limiter_loom)))]
pub(crate) struct UnsafeCell<T>(core::cell::UnsafeCell<T>);

#[cfg(all(feature = "keyed", not(atomic_limiter_loom)))]
impl<T> UnsafeCell<T> {
    #[inline(always)]
    pub(crate) fn new(value: T) -> Self {
        Self(core::cell::UnsafeCell::new(value))
    }

    #[inline(always)]
    pub(crate) fn with<R>(&self, access: impl FnOnce(*const T) -> R) -> R {
        access(self.0.get())
    }

    #[inline(always)]
    pub(crate) fn with_mut<R>(&self, access: impl FnOnce(*mut T) -> R) -> R {
        access(self.0.get())
    }
}

/// Marks its branch as unlikely.
#[cold]
#[inline]
pub(crate) fn mark_cold() {}

/// Keeps `operation` out of a fast path's code.
#[cold]
#[inline(never)]
pub(crate) fn run_cold<T>(operation: impl FnOnce() -> T) -> T {
    operation()
}
